"""What counting tells of many candidates at once: spread from the asker, and never searched by pair.

A walk goes from the asker to its last partners, to their last partners (its peers), and to what each peer
took just before and after. In a bipartite graph that is co-visitation. Counts and ages enter as logarithms,
and an event that never was as 0. No number depends on how nodes are numbered, or on the other candidates.
"""

from typing import NamedTuple

import numpy as np

from dytag_dist.graph.adjacency import Adjacency, places_before
from dytag_dist.graph.compiled import compiled, inlined

_RANKS = (1, 2, 4, 8, 16, 48, 160)  # the latest but so many events of a node, whose ages tell how busy it is
_REMEMBERED = 2048  # of the asker's own events, so that a hub costs no more than that
_PLACES = 8  # of a peer's events, to either side of the one that it shares
_SMALLEST_TABLE = 4096

# A candidate's numbers tell of its own activity, and then of these.
HISTORY, SHARED, WALKS, WIDTH = 14, 26, 30, 42
PARTS = {"history": slice(HISTORY, SHARED), "shared": slice(SHARED, WALKS), "walks": slice(WALKS, WIDTH)}
# Roughly what the numbers are for a candidate in training. A network learns faster from centred ones.
USUAL = (
    1,
    1.5,
    2,
    0.3,
    1.5,
    2.3,
    2,
    1.7,
    1.3,
    1,
    0.5,
    0.2,
    1.7,
    1.7,
    *[0] * (WALKS - HISTORY),
    *[0.4] * (WIDTH - WALKS),
)
ASKER_WIDTH = 16
_SUMS = WIDTH - WALKS
_ONE = np.float32(1)


class Events(NamedTuple):
    src: np.ndarray
    time: np.ndarray
    unit: float  # of the time scale


class Reach(NamedTuple):
    partners: int  # of the asker's last events, from which walks start
    peers: int  # of each partner's last events, which they follow


def _by_place() -> np.ndarray:
    """[2 * _PLACES + 1, _SUMS]: how each sum weighs a step by its offset from the shared event."""
    offset = np.arange(-_PLACES, _PLACES + 1)
    near, flat, after = 0.7 ** (abs(offset) - 1.0), np.ones(len(offset)), offset > 0
    columns = [
        near * after,
        near * ~after,
        near * after,
        near,
        flat,
        flat,
        near,
        near,
        flat,
        near,
        near,
        near,
    ]
    return (np.stack(columns, axis=1) * (offset != 0)[:, None]).astype(np.float32)


_BY_PLACE = _by_place()


@inlined
def _log(value: float) -> np.floating:
    """Within 0.09 of log2(1 + value), from the bits of its float."""
    return (np.float32(value + 1).view(np.int32) - 0x3F800000) * np.float32(2**-23)


@inlined
def _size(value: float) -> np.floating:
    return _log(value) * np.float32(1 / 4)


@inlined
def _nearness(distance: float) -> np.floating:
    return np.float32(4.5) - _log(distance) * np.float32(1 / 5)


@inlined
def _column(table: np.ndarray, candidates: np.ndarray, node: int) -> tuple[int, int]:
    """The first candidate that is this node, or -1; and its slot in the hash table."""
    slot = node & (len(table) - 1)
    while table[slot] >= 0 and candidates[table[slot]] != node:
        slot = (slot + 1) & (len(table) - 1)
    return table[slot], slot


@compiled
def spread(
    graph: Adjacency,
    stream: Events,
    reach: Reach,
    askers: np.ndarray,
    times: np.ndarray,
    cuts: np.ndarray,
    candidates: np.ndarray,
    of_askers: np.ndarray,
    of_candidates: np.ndarray,
) -> None:
    """Fills [askers, ASKER_WIDTH] and [askers, candidates, WIDTH], which come as zeros."""
    size = _SMALLEST_TABLE
    while size < 4 * candidates.shape[1]:
        size *= 2
    table, slots = np.full(size, -1, np.int32), np.empty(candidates.shape[1], np.int64)
    for row, asker in enumerate(askers):
        nodes, found, now, cut = candidates[row], of_candidates[row], times[row], cuts[row]
        for column, node in enumerate(nodes):
            first, slots[column] = _column(table, nodes, node)
            table[slots[column]] = column if first < 0 else first
        start, end = places_before(graph, asker, cut)
        _activity(graph, stream, asker, start, end, now, cut, of_askers[row])
        _history(graph, stream, asker, start, end, now, cut, table, nodes, found)
        born = _walks(graph, reach, asker, start, end, cut, table, nodes, found, of_askers[row])
        for column, node in enumerate(nodes):
            numbers = found[column]
            if table[slots[column]] != column:
                numbers[:] = found[table[slots[column]]]
                continue
            its_start, its_end = places_before(graph, node, cut)
            _activity(graph, stream, node, its_start, its_end, now, cut, numbers)
            if its_end > its_start and end > start:  # nodes that arose together tend to be visited together
                numbers[12] = _nearness(abs(graph.events[its_start] - born[0]))
                numbers[13] = _nearness(np.abs(graph.events[its_start] - born).mean())
            for place in range(HISTORY, HISTORY + 4):
                numbers[place] = _size(4 * numbers[place])
            for place in range(SHARED, WIDTH):
                numbers[place] = _size(64 * numbers[place])
            numbers[HISTORY + 10] += node == asker
        table[slots] = -1


@inlined
def _activity(
    graph: Adjacency,
    stream: Events,
    node: int,
    start: int,
    end: int,
    now: float,
    cut: int,
    numbers: np.ndarray,
) -> None:
    """Ages in events of the stream tell a quiet node from a quiet hour."""
    if end == start:
        return
    first, last = graph.events[start], graph.events[end - 1]
    numbers[0], numbers[1] = _size(end - start), _nearness(cut - first)
    numbers[2] = _nearness((now - stream.time[last]) / stream.unit)
    numbers[3] = stream.src[last] == node
    numbers[4] = _nearness((now - stream.time[graph.events[max(start, end - 4)]]) / stream.unit)
    for place in range(len(_RANKS)):
        if end - _RANKS[place] >= start:
            numbers[5 + place] = _nearness(cut - graph.events[end - _RANKS[place]])


@compiled
def _history(
    graph: Adjacency,
    stream: Events,
    asker: int,
    start: int,
    end: int,
    now: float,
    cut: int,
    table: np.ndarray,
    candidates: np.ndarray,
    found: np.ndarray,
) -> None:
    """The events between the asker and each candidate: how many, and when the last ones were."""
    for since in range(min(end - start, _REMEMBERED)):
        place = end - 1 - since
        column, _ = _column(table, candidates, graph.others[place])
        if column < 0:
            continue
        numbers, event = found[column, HISTORY:], graph.events[place]
        is_sent, earlier = stream.src[event] == asker, numbers[0]
        age = _nearness((now - stream.time[event]) / stream.unit)
        numbers[0] += 1
        numbers[1] += is_sent
        numbers[2] += 8 / (8 + since) ** 2 * 8
        numbers[3] += 64 / (64 + since) ** 2 * 64
        if earlier == 0:
            numbers[4], numbers[5], numbers[6] = age, _nearness(cut - event), _nearness(since * since)
            numbers[10] = 2 * is_sent - 1
            its_end = places_before(graph, candidates[column], cut)[1]
            numbers[11] = _nearness((its_end - 1 - graph.twins[place]) ** 2)
        elif earlier == 1:
            numbers[7] = age
        elif earlier == 4:
            numbers[8] = age
        numbers[9] = _nearness(cut - event)


@compiled
def _walks(
    graph: Adjacency,
    reach: Reach,
    asker: int,
    start: int,
    end: int,
    cut: int,
    table: np.ndarray,
    candidates: np.ndarray,
    found: np.ndarray,
    of_asker: np.ndarray,
) -> np.ndarray:
    """Adds up the walks of two and of three steps. Returns the first events of the last few partners."""
    starts, events, others, twins = graph
    partners, weights = np.empty(reach.partners, np.int64), np.empty(_SUMS, np.float32)
    born, spans, count = np.empty(5, np.int64), np.empty((reach.peers, 4), np.int64), 0
    for since in range(min(end - start, 4 * reach.partners)):
        partner, met = others[end - 1 - since], events[end - 1 - since]
        if count == reach.partners or partner in partners[:count]:
            continue
        first, last = places_before(graph, partner, cut)
        if count < len(born):
            born[count] = events[first]
        of_asker[12] += _size(last - first) * (count == 0)
        of_asker[13] += _size(last - first)
        of_asker[14] += _nearness(cut - events[first])
        of_asker[15] = _size(since)
        peers, steep, gentle = (
            min(reach.peers, last - first),
            np.float32(0.5) ** count,
            np.float32(0.88) ** count,
        )
        partners[count], count = partner, count + 1
        rarity = _ONE / np.sqrt(np.float32(peers))
        for age in range(peers):  # without branches, so that these reads overlap; the last two warm the cache
            peer, middle = others[last - 1 - age], twins[last - 1 - age]
            low, high = max(starts[peer], middle - _PLACES), min(starts[peer + 1], middle + _PLACES + 1)
            spans[age, 0], spans[age, 1], spans[age, 2], spans[age, 3] = (
                low,
                high,
                others[low],
                others[high - 1],
            )
        for age in range(peers):
            place = last - 1 - age
            peer, shared, middle = others[place], events[place], twins[place]
            if peer == asker:
                continue
            fresh, lately = np.float32(4 / (4 + age)), np.float32(2000 / (2000 + cut - shared))
            column, _ = _column(table, candidates, peer)
            if column >= 0:
                sums = found[column, SHARED:]
                sums[0] += rarity * rarity
                sums[1] += steep * fresh
                sums[2] += gentle * lately
                sums[3] += gentle * 30 / (30 + abs(shared - met))
            for step in range(spans[age, 0], spans[age, 1]):
                column, _ = _column(table, candidates, others[step])
                if column < 0 or events[step] >= cut:
                    continue
                together = np.float32(20 / (20 + abs(events[step] - shared)))
                recent = np.float32(3000 / (3000 + cut - events[step]))
                weights[0] = weights[1] = steep * rarity
                weights[2] = weights[3] = weights[4] = gentle * rarity
                weights[5], weights[6] = rarity * rarity, steep * fresh
                weights[7], weights[8] = steep * rarity * together, gentle * rarity * together
                weights[9], weights[10] = gentle * recent, rarity * rarity * gentle
                weights[11] = gentle * rarity * fresh * together
                sums, by_place = found[column, WALKS:], _BY_PLACE[step - middle + _PLACES]
                for number in range(_SUMS):
                    sums[number] += weights[number] * by_place[number]
    of_asker[13:15] /= max(1, count)
    return born[: min(count, len(born))]
