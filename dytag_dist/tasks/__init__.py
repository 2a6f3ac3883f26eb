"""What a model is asked, how it is penalised and how it is measured."""
