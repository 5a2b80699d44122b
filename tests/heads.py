"""Adapters that classify or embed, each with PEFT's model as its oracle."""

from typing import NamedTuple

import torch

from compiled_lora import LoRARequest
from tests.models import make_task_adapter

TOLERANCE = {"atol": 2e-3, "rtol": 0}


class Head(NamedTuple):
    lora: LoRARequest
    peft_model: torch.nn.Module

    @torch.no_grad()
    def run(self, token_ids):
        return self.peft_model(input_ids=torch.tensor([token_ids]), use_cache=False)

    def logits(self, token_ids):
        return self.run(token_ids).logits[0]

    def embedding(self, token_ids, pooling="last", normalize=True):
        return pooled(self.run(token_ids).last_hidden_state[0], pooling, normalize)

    def assert_classified(self, output):
        expected = self.logits(output.prompt_token_ids)
        torch.testing.assert_close(torch.tensor(output.outputs.logits), expected, **TOLERANCE)
        probs = expected.softmax(0) if len(expected) > 1 else expected.sigmoid()
        torch.testing.assert_close(torch.tensor(output.outputs.probs), probs, **TOLERANCE)
        assert (output.finished, output.outputs.finish_reason) == (True, "stop")

    def assert_embedded(self, output, pooling="last", normalize=True):
        expected = self.embedding(output.prompt_token_ids, pooling, normalize)
        torch.testing.assert_close(torch.tensor(output.outputs.embedding), expected, **TOLERANCE)


def pooled(hidden_states, pooling, normalize):
    vector = hidden_states[-1] if pooling == "last" else hidden_states.mean(0)
    return torch.nn.functional.normalize(vector, dim=0) if normalize else vector


def make_head(model, folder, lora_id, num_labels=None, **settings):
    """A classifier with so many labels, or else an adapter that embeds."""
    task = "SEQ_CLS" if num_labels else "FEATURE_EXTRACTION"
    peft_model = make_task_adapter(model, folder, task, num_labels or 2, seed=lora_id, **settings)
    return Head(LoRARequest(folder.name, lora_id, folder), peft_model)
