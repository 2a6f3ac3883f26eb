"""What each protocol decides. No other module asks for a protocol by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProtocolRules:
    withheld_nodes: float  # the default of `split.withheld_nodes`
    causal: bool  # memory advances by windows; else after every training-sized batch, ties or not
    carries_memory: bool  # from training into the final figures; else it is replayed with the best weights
    avoids_true_destination: bool  # when drawing a negative
    inductive_negatives: bool  # inductive events draw their negatives from their own destinations
    averages_batches: bool  # AP, AUC and accuracy are means over training-sized batches


PROTOCOLS = {
    "strict": ProtocolRules(
        withheld_nodes=0.0,
        causal=True,
        carries_memory=False,
        avoids_true_destination=True,
        inductive_negatives=False,
        averages_batches=False,
    ),
    "published": ProtocolRules(
        withheld_nodes=0.1,
        causal=False,
        carries_memory=True,
        avoids_true_destination=False,
        inductive_negatives=True,
        averages_batches=True,
    ),
}
