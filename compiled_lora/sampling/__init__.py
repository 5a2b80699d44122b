"""From logits to tokens: the sampler, log-probabilities and grammars."""
