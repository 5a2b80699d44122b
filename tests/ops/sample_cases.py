"""Problems for the sampler op, and its oracle: a sort and a running sum, in float64."""

import math
import random
from dataclasses import dataclass

import torch

from compiled_lora.ops.sample_tables import IN_OUTPUT, IN_PROMPT, Drawn, Settings

PLAIN = Settings(
    is_wanted=1,
    logits_row=0,
    wants_logprob=0,
    is_processed=0,
    temperature=1,
    top_k=0,
    top_p=1,
    min_p=0,
    uniform=0.5,
    bias_row=-1,
    bitmask_row=-1,
    count_slot=-1,
    repetition_penalty=1,
    frequency_penalty=0,
    presence_penalty=0,
    step_row=0,
    num_uncounted=0,
    saves_counts=0,
)
PADDING = Settings(*[0] * len(PLAIN))
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}
CHAT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
PROCESSED = {"wants_logprob": 1, "is_processed": 1}
KINDS = [
    {"temperature": 0},
    {"temperature": 0, "wants_logprob": 1, "bias_row": 0, "bitmask_row": 1} | PENALTIES,
    {"wants_logprob": 1},
    {"temperature": 0.7, "top_p": 0.9},
    CHAT,
    {"top_k": 1},
    {"temperature": 1.5, "top_k": 300, "wants_logprob": 1} | PENALTIES,
    {"min_p": 0.05},
    {"min_p": 0.01, "top_k": 50, "top_p": 0.5, "bias_row": 1},
    {"temperature": 30, "top_p": 0.3, "bitmask_row": 0} | PENALTIES,
    {"top_k": 40, "bitmask_row": 2},  # more than are allowed
    {"temperature": 1e-5, "top_p": 0.999},
    {"top_p": 5e-324},
    PROCESSED | {"temperature": 0},
    PROCESSED | {"temperature": 0, "bitmask_row": 1} | PENALTIES,
    PROCESSED | {"temperature": 0.6},
    PROCESSED | {"temperature": 1.3, "top_p": 0.9, "bias_row": 0},
    PROCESSED | CHAT,
    PROCESSED | {"min_p": 0.05},
]
ROUNDING = 2e-6
"""Of the total weight: how far float32 may move the ends of a token's share."""


@dataclass
class SampleCase:
    logits: torch.Tensor
    samples: list[Settings]
    step_token_ids: torch.Tensor
    sampled_token_ids: torch.Tensor
    counts: torch.Tensor
    biases: torch.Tensor
    bitmasks: torch.Tensor

    def arguments(self):
        """With copies of the two that the op changes."""
        settings = torch.tensor(self.samples, dtype=torch.float64, device=self.logits.device)
        changed = (self.sampled_token_ids.clone(), self.counts.clone())
        return self.logits, settings, self.step_token_ids, *changed, self.biases, self.bitmasks

    def run(self, sample):
        return [Drawn(*row) for row in sample(*self.arguments())[0].tolist()]

    def check(self, sample):
        """Hold all that the op returns and changes to the oracle."""
        arguments = self.arguments()
        table, scores = sample(*arguments)
        sampled, counts = self.sampled_token_ids.clone(), self.counts.clone()
        for index, (own, row) in enumerate(zip(self.samples, table.tolist(), strict=True)):
            if own.is_wanted:
                self._check_one(own, Drawn(*row))
                sampled[index] = int(Drawn(*row).token_id)
            if own.is_processed:
                self._check_processed(own, Drawn(*row), scores[index].double())
            if own.saves_counts:
                counts[own.count_slot] = self._counts(own)
        assert torch.equal(arguments[3], sampled)
        assert torch.equal(arguments[4], counts)

    def _check_one(self, own, drawn):
        token, scores = int(drawn.token_id), self._scores(own)
        assert math.isclose(drawn.best_score, scores.max(), rel_tol=1e-6, abs_tol=1e-6), own
        if own.temperature == 0:
            assert token == scores.argmax(), own
        else:
            shares = [_share(scores, each, token) for each in _within_rounding(own)]
            assert any(a < b and a - ROUNDING <= own.uniform < b + ROUNDING for a, b in shares), own
        if own.wants_logprob and not own.is_processed:
            logits = self.logits[own.logits_row].double()
            logprob = drawn.value - drawn.max_value - drawn.log_total
            assert (drawn.temperature, drawn.floor) == (1, -math.inf)
            assert math.isclose(logprob, logits.log_softmax(0)[token], abs_tol=1e-5), own
            assert drawn.rank == (logits > logits[token]).sum() + 1, own

    def _check_processed(self, own, drawn, given_scores):
        token, scores = int(drawn.token_id), self._scores(own)
        torch.testing.assert_close(given_scores, scores, rtol=1e-6, atol=1e-6)
        assert drawn.value == given_scores[token], own
        assert drawn.rank == (given_scores > drawn.value).sum() + 1, own
        logprobs = (given_scores - drawn.max_value) / drawn.temperature - drawn.log_total
        probabilities = logprobs.exp() * (given_scores >= drawn.floor)
        own = own._replace(temperature=own.temperature or 1)
        expected = [_probabilities(scores, each) for each in _within_rounding(own)]
        assert any(torch.allclose(probabilities, each, 2e-5, 1e-30) for each in expected), own

    def _counts(self, own):
        counts = self.counts[own.count_slot].clone()
        for row in range(own.step_row - own.num_uncounted + 1, own.step_row + 1):
            token = int(self.step_token_ids[row])
            counts[self.sampled_token_ids[-1 - token] if token < 0 else token] += IN_OUTPUT
        return counts

    def _scores(self, own):
        """They are float32's, since its rounding says which of them tie."""
        scores = self.logits[own.logits_row].float()
        if own.bias_row >= 0:
            scores = scores + self.biases[own.bias_row]
        if own.count_slot >= 0:
            counts = torch.zeros_like(scores)
            counts[: self.counts.shape[1]] = self._counts(own)[: len(scores)]
            factors = torch.full_like(scores, own.repetition_penalty)
            repeated = torch.where(scores > 0, scores / factors, scores * factors)
            times = counts // IN_OUTPUT
            scores = torch.where(counts > 0, repeated, scores) - own.frequency_penalty * times
            scores -= own.presence_penalty * times.clamp(max=1)
        if own.bitmask_row >= 0:
            tokens = torch.arange(len(scores), device=scores.device)
            bits = self.bitmasks[own.bitmask_row][tokens // 32] >> tokens % 32
            scores = scores.masked_fill(bits & 1 == 0, -math.inf)
        return scores.double()


def _within_rounding(own):
    top_ps = {own.top_p * (1 + d * (own.top_p < 1)) for d in (-ROUNDING, 0, ROUNDING)}
    return [own._replace(top_p=top_p) for top_p in top_ps]


def _share(scores, own, token):
    """The random numbers from which, and up to which, this token is drawn."""
    probabilities = _probabilities(scores, own)
    start = probabilities[:token].sum()
    return float(start), float(start + probabilities[token])


def _probabilities(scores, own):
    weights = ((scores - scores.max()) / own.temperature).exp()
    ranked = weights.sort(descending=True).values
    floor = max(own.min_p, ranked[own.top_k - 1])
    if own.top_p < 1:
        mass = ranked[ranked >= floor].cumsum(0)
        floor = ranked[(mass < own.top_p * mass[-1]).sum()]
    kept = weights * (weights >= floor)
    return kept / kept.sum()


def sample_case(vocab_size, kinds=KINDS, spread=3.0, dtype=torch.float32, device="cpu", seed=0):
    """A sample of each kind, in another order than their logits. Likely tokens have counts."""
    rng, generator = random.Random(seed), torch.Generator(device).manual_seed(seed)
    options = {"generator": generator, "device": device}
    count = len(kinds)
    logits = (torch.randn(count, vocab_size, **options) * spread).to(dtype)
    likeliest = logits.topk(min(30, vocab_size)).indices
    counts = torch.zeros(count, -(-vocab_size // 16) * 16, dtype=torch.int32, device=device)
    seen = torch.randint(3 * IN_OUTPUT + IN_PROMPT, likeliest.shape, **options)
    counts.scatter_(1, likeliest, seen.int())
    # Each sample's newest tokens are its two likeliest. The older is a placeholder.
    sampled_token_ids = likeliest[:, 0].clone()
    placeholders = -1 - torch.arange(count, device=device)
    step_token_ids = torch.stack([placeholders, likeliest[:, 1]], 1).flatten().int()
    biases = torch.randn(2, vocab_size, **options)
    biases[:, ::3] = -math.inf
    bitmasks = torch.randint(-(2**31), 2**31, (3, -(-vocab_size // 32)), **options).int()
    bitmasks[2, 1:] = 0

    samples = []
    for index, kind in enumerate(kinds):
        row = count - 1 - index
        own = PLAIN._replace(**{"logits_row": row, "uniform": rng.random()} | kind)
        if "repetition_penalty" in kind:
            has_draft = index % 2
            own = own._replace(count_slot=row, step_row=2 * row + has_draft)
            own = own._replace(num_uncounted=1 + has_draft, saves_counts=1 - has_draft)
        samples.append(own if own.is_wanted else PADDING)
    return SampleCase(logits, samples, step_token_ids, sampled_token_ids, counts, biases, bitmasks)


def check_ties_at_the_floor_are_kept(sample, device):
    """Tokens 3, 200 and 299 tie for second place, and the rest are far behind."""
    uniforms = (0, 0.4, 0.7, 1 - 2**-53)
    kinds = [kind | {"uniform": u} for kind in ({"top_k": 2}, {"top_p": 0.4}) for u in uniforms]
    case = sample_case(300, [*kinds, {"temperature": 0, "bias_row": 0}], device=device)
    case.logits[:] = -9
    case.logits[:, [3, 130, 200, 299]] = torch.tensor([1, 1.5, 1, 1], device=device)
    case.biases[0] = 0
    case.biases[0, 130] = -math.inf
    assert [drawn.token_id for drawn in case.run(sample)] == [3, 130, 200, 299] * 2 + [3]


def check_adjacent_floats_are_told_apart(sample, device):
    case = sample_case(200, [{"top_k": k, "uniform": 1 - 2**-53} for k in (1, 2, 5)], device=device)
    case.logits[:] = 100 - torch.arange(200, device=device) * 2**-17
    assert [drawn.token_id for drawn in case.run(sample)] == [0, 1, 4]


def check_scores_whose_weights_round_to_one_are_told_apart(sample, device):
    kinds = [kind | {"uniform": 1 - 2**-53} for kind in ({"top_k": 3}, {"top_p": 0.0225})]
    case = sample_case(200, kinds, device=device)
    case.logits[:] = -torch.arange(200, device=device) * 2**-40
    assert [drawn.token_id for drawn in case.run(sample)] == [2, 4]


def check_void_rows_are_marked(sample, device):
    """A logit that has overflowed counts even if it is ruled out."""
    kinds = [{"temperature": t, "top_p": 0.5, "bias_row": 0} for t in (0, 1) for _ in range(5)]
    case = sample_case(150, kinds, device=device)
    logits = case.logits.view(2, 5, -1)
    logits[:, 3, 3], logits[:, 2, 3], logits[:, 1] = math.nan, math.inf, -math.inf
    logits[:, 0, 1:] = -math.inf  # which leaves one token, and the bias bans that
    drawn = case.run(sample)
    marks = ["good" if math.isfinite(d.best_score) else str(d.best_score) for d in drawn]
    assert marks == ["good", "nan", "nan", "nan", "-inf"] * 2
    assert all(0 <= each.token_id < 150 for each in drawn)


def check_other_samples_change_no_bit(sample, device):
    """Nor do the columns that another's adapter adds, which are -inf for this one."""
    case = sample_case(1000, [CHAT, {"top_p": 0.9, "wants_logprob": 1}], 1.0, device=device)
    together = case.run(sample)
    case.logits = torch.nn.functional.pad(case.logits, (0, 160), value=-math.inf)
    samples = case.samples
    case.samples = samples[:1]
    assert case.run(sample)[0][:2] == together[0][:2]
    case.samples = samples[1:]
    assert case.run(sample)[0]._replace(log_total=0) == together[1]._replace(log_total=0)


def check_a_penalty_divides_as_float32_does(sample, device):
    """The second over 1.05 is the first exactly, but a bit more in float32, so they do not tie."""
    case = sample_case(100, [{"top_k": 1, "uniform": 0, "repetition_penalty": 1.05}], device=device)
    case.logits[:] = -1
    case.logits[0, :2] = torch.tensor([180 / 512, 189 / 512], device=device)
    case.counts[0, :2] = torch.tensor([0, IN_PROMPT], device=device)
    case.samples = [case.samples[0]._replace(num_uncounted=0)]
    (drawn,) = case.run(sample)
    assert (drawn.token_id, drawn.best_score) == (1, 180 / 512 + 2**-25)


EDGE_CHECKS = [
    check_a_penalty_divides_as_float32_does,
    check_ties_at_the_floor_are_kept,
    check_adjacent_floats_are_told_apart,
    check_scores_whose_weights_round_to_one_are_told_apart,
    check_void_rows_are_marked,
    check_other_samples_change_no_bit,
]
