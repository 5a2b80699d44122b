"""examples/grpo.py: TRL's GRPOTrainer, with our rollouts from its live weights."""

import statistics

import pytest
import torch

from tests.models import make_model
from tests.tiny_tokenizers import byte_level

pytest.importorskip("trl")

from examples import grpo


def test_our_log_probabilities_are_the_trainers_after_each_step(tmp_path, monkeypatch):
    model = str(make_model(tmp_path / "model"))
    byte_level().save_pretrained(model)
    from_trainer, from_base = [], []

    def mean_token(completion_ids, **_):
        """A random model names no city, and equal rewards would teach it nothing."""
        return [statistics.fmean(token_ids) for token_ids in completion_ids]

    monkeypatch.setattr(grpo, "right_and_brief", mean_token)
    with grpo.start_engine(model) as llm:
        trainer = grpo.make_trainer(llm, model, 4, str(tmp_path / "output"))
        compute_loss = trainer.compute_loss

        def distance(inputs):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            with torch.no_grad():
                theirs, *_ = trainer._get_per_token_logps_and_entropies(  # noqa: SLF001
                    trainer.model, ids, mask, inputs["completion_ids"].shape[1]
                )
            errors = theirs - inputs["sampling_per_token_logps"]
            return errors[inputs["completion_mask"].bool()].abs().max().item()

        def comparing(model, inputs, **options):
            from_trainer.append(distance(inputs))
            with trainer.model.disable_adapter():
                from_base.append(distance(inputs))
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = comparing
        trainer.train()
    assert len(from_trainer) == 4
    assert max(from_trainer) < 2e-3
    assert min(from_base[1:]) > 2e-2


@pytest.mark.slow
def test_the_reward_rises():
    rewards = grpo.train()
    assert statistics.mean(rewards[-4:]) > statistics.mean(rewards[:4]) + 0.15
