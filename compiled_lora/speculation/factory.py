"""Puts a speculator together for the method that the settings name."""

import logging

from ..api.speculative_config import SpeculativeConfig
from ..runner.model_runner import ModelRunner
from .cost_model import estimate_step_seconds
from .eagle3.proposer import Eagle3Proposer
from .model_proposer import ModelProposer
from .ngram import NgramProposer
from .policy import DraftPolicy
from .proposer import Proposer
from .speculator import Speculator

logger = logging.getLogger(__name__)


def create_speculator(
    config: SpeculativeConfig, target: ModelRunner, draft: ModelRunner | None
) -> Speculator:
    """`draft` runs the model that `find_draft_model` found, if it found one."""
    proposer: Proposer
    if draft is None:
        proposer = NgramProposer(config.lookup_lengths)
    elif config.method == "eagle3":
        proposer = Eagle3Proposer(draft, target)
    else:
        proposer = ModelProposer(draft, target.decoder.spec.vocab_size)
    if proposer.max_model_len < target.limits.max_model_len:
        logger.warning(
            "drafting stops at %d tokens, the draft's context length", proposer.max_model_len
        )
    step_seconds = estimate_step_seconds(target.decoder, draft.decoder if draft else None)
    policy = DraftPolicy(config.num_speculative_tokens, step_seconds if config.adaptive else None)
    return Speculator(proposer, policy, target.limits)
