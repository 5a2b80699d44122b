"""`classify` and `embed`, against PEFT, in the same steps as generation."""

import asyncio
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from compiled_lora import LLM, AsyncLLM, LoRAMix, RequestError, SamplingParams
from compiled_lora.api.pooling_params import PoolingParams
from compiled_lora.api.request import Request
from compiled_lora.runner import memory, model_runner
from compiled_lora.runner.executor import Executor
from compiled_lora.runner.pooling import start_pooling
from compiled_lora.scheduler.plan import Pooling
from tests.conftest import CPU
from tests.distributed.conftest import TWO, ranks_on_threads  # noqa: F401
from tests.heads import TOLERANCE, make_head, pooled
from tests.model.preemption import room_for_three_pages
from tests.models import VOCAB, edit_tensors, make_model, random_prompt, scored
from tests.server.conftest import offline, text_model  # noqa: F401
from tests.watching import spying_on

CLASSIFY = PoolingParams("classify")
LAST = PoolingParams("embed", "last", normalize=False)
MEAN = PoolingParams("embed", "mean", normalize=False)
PAD = 0


@pytest.fixture(scope="module")
def heads_of(tiny, tmp_path_factory):
    """heads_of(family): a reward model, a guard with five labels, and an adapter that embeds."""

    @functools.cache
    def build(family="llama"):
        make = functools.partial(make_head, tiny(family).model)
        folder = tmp_path_factory.mktemp("heads")
        return SimpleNamespace(
            reward=make(folder / "reward", 101, num_labels=1),
            guard=make(folder / "guard", 102, num_labels=5, r=20),
            embedder=make(folder / "embedder", 103),
        )

    return build


@pytest.fixture
def heads(heads_of):
    return heads_of()


def run(llm, *requests):
    """The outputs of (prompt, parameters, adapter) triples, which are submitted together."""
    numbered = [Request(str(index), *each) for index, each in enumerate(requests)]
    outputs = list(llm.llm_engine.run_to_completion(numbered))
    return sorted(outputs, key=lambda output: int(output.request_id))


def check_beside_generation(llm, family, heads, lengths=(9, 1, 130, 12, 70, 215, 5), seed=0):
    """Run every kind of request in one batch. Returns the plans of its steps."""
    prompts = [random_prompt(length, seed + index) for index, length in enumerate(lengths)]
    kinds = [
        (scored(8), family.loras[0]),
        (CLASSIFY, heads.reward.lora),
        (CLASSIFY, heads.guard.lora),
        (MEAN, heads.embedder.lora),
        (LAST, heads.embedder.lora),
        (MEAN, heads.embedder.lora),
        (scored(8), None),
    ]
    with spying_on(Executor, "execute_model") as steps:
        outputs = run(llm, *((p, *kind) for p, kind in zip(prompts, kinds, strict=True)))
    policy, reward, guard, short_mean, last, long_mean, base = outputs
    family.oracle.assert_matches(policy)
    family.oracle.assert_matches(base)
    heads.reward.assert_classified(reward)
    heads.guard.assert_classified(guard)
    heads.embedder.assert_embedded(last, "last", normalize=False)
    for mean in (short_mean, long_mean):
        heads.embedder.assert_embedded(mean, "mean", normalize=False)
    assert llm.llm_engine.core.stats().kv_cache_usage_perc == 0
    return [call.args[1] for call in steps.call_args_list]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "mixtral", "qwen3_next"])
def test_heads_match_peft_in_the_same_steps_as_generation(tiny, heads_of, family):
    plans = check_beside_generation(tiny(family).engine(), tiny(family), heads_of(family), seed=900)
    tasks = [{each.placement.adapter.task for each in plan.adapters} for plan in plans]
    assert {"generate", "classify", "embed"} in tasks


@pytest.mark.parametrize("family", ["granite", "falcon_h1"])
def test_an_embedding_lacks_the_factor_of_the_models_logits(tiny, family, tmp_path):
    head = make_head(tiny(family).model, tmp_path / "e", 104, target_modules=["q_proj", "up_proj"])
    (output,) = (
        tiny(family).engine().embed(random_prompt(9), lora_request=head.lora, normalize=False)
    )
    head.assert_embedded(output, normalize=False)


def test_the_public_calls(llama, heads):
    llm, prompts = llama.engine(), [random_prompt(7), random_prompt(20)["prompt_token_ids"]]
    reward, guard = llm.classify(prompts, lora_request=[heads.reward.lora, heads.guard.lora])
    heads.reward.assert_classified(reward)
    heads.guard.assert_classified(guard)
    likeliest = int(heads.guard.logits(prompts[1]).argmax())
    assert (guard.outputs.num_classes, guard.outputs.label) == (5, f"LABEL_{likeliest}")
    (by_default,) = llm.embed(prompts[1], lora_request=heads.embedder.lora)
    heads.embedder.assert_embedded(by_default, "last", normalize=True)
    (mean,) = llm.embed(prompts[0], lora_request=heads.embedder.lora, pooling="mean")
    heads.embedder.assert_embedded(mean, "mean", normalize=True)
    assert llm.embed([]) == []


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_model_that_generates_can_embed(llama, is_adapted):
    lora = llama.loras[0] if is_adapted else None
    (output,) = llama.engine().embed(random_prompt(9), lora_request=lora, pooling="mean")
    with llama.oracle.adapted(lora) as model, torch.no_grad():
        found = model(torch.tensor([output.prompt_token_ids]), output_hidden_states=True)
    expected = pooled(found.hidden_states[-1][0], "mean", normalize=True)
    torch.testing.assert_close(torch.tensor(output.outputs.embedding), expected, **TOLERANCE)


def test_a_conversation_is_judged_as_it_stands(offline, heads):  # noqa: F811
    chat = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    (one,) = offline.classify(chat, lora_request=heads.reward.lora)
    assert one.prompt == "<user>2+2?<assistant>4"
    heads.reward.assert_classified(one)
    outputs = offline.embed([chat[:1], "<user>2+2?"], lora_request=heads.embedder.lora)
    assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids


@pytest.mark.parametrize("token_ids", [[5, PAD, 6, PAD, PAD], [PAD, PAD]])
def test_a_head_passes_over_trailing_padding_and_an_embedding_does_not(llama, heads, token_ids):
    heads.guard.assert_classified(
        *llama.engine().classify(token_ids, lora_request=heads.guard.lora)
    )
    (output,) = llama.engine().embed(token_ids, lora_request=heads.embedder.lora)
    heads.embedder.assert_embedded(output)
    assert output.prompt_token_ids == token_ids


def test_a_head_with_a_token_of_its_own_and_one_in_a_mix(llama, heads, tmp_path):
    head = make_head(llama.model, tmp_path / "larger", 105, num_labels=2, vocab=VOCAB + 1)
    head.assert_classified(*llama.engine().classify([7, VOCAB, 8], lora_request=head.lora))
    mixes = [LoRAMix([(llama.loras[0], scale), (heads.guard.lora, 1)]) for scale in (1e-9, 1)]
    alone, mixed = llama.engine().classify([[7, 8]] * 2, lora_request=mixes)
    heads.guard.assert_classified(alone)
    assert mixed.outputs.logits != pytest.approx(alone.outputs.logits, abs=2e-2)


def test_the_last_token_takes_a_cached_prefix_and_a_mean_computes_it_again(eager, heads):
    llm, prompt, lora = eager(), random_prompt(200), heads.embedder.lora
    outputs = [run(llm, (prompt, params, lora))[0] for params in (MEAN, LAST, MEAN)]
    assert [output.num_cached_tokens for output in outputs] == [0, 192, 0]
    for output, pooling in zip(outputs, ("mean", "last", "mean"), strict=True):
        heads.embedder.assert_embedded(output, pooling, normalize=False)
    outputs = [llm.classify(prompt, lora_request=heads.guard.lora)[0] for _ in range(2)]
    assert [output.num_cached_tokens for output in outputs] == [0, 192]
    heads.guard.assert_classified(outputs[1])


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_a_mean_goes_on_after_a_preemption(eager, heads, enable_prefix_caching):
    settings = {"max_num_batched_tokens": 16, "enable_prefix_caching": enable_prefix_caching}
    with mock.patch.object(memory, "_divide_kv_cache", room_for_three_pages):
        llm = eager(max_model_len=192, **settings)
    # The answer needs its second page when the mean has summed more than one of its own two.
    answer = (random_prompt(59), SamplingParams(max_tokens=9, ignore_eos=True), None)
    _, mean = run(llm, answer, (random_prompt(127, seed=1), MEAN, heads.embedder.lora))
    assert llm.llm_engine.core.scheduler.num_preemptions > 0
    heads.embedder.assert_embedded(mean, "mean", normalize=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_sum_has_the_same_bits_however_it_is_chunked(dtype):
    torch.manual_seed(0)
    hidden_states = (torch.randn(700, 64) * torch.logspace(-14, 2, 700)[:, None]).to(dtype)

    def total(*starts):
        chunks = [Pooling(range(*rows)) for rows in zip(starts, [*starts[1:], 700], strict=True)]
        return sum(start_pooling(chunks, hidden_states, None, is_by_sample=False).read())

    assert total(0).tolist() == total(0, 1, 333, 650).tolist()
    assert total(0) == pytest.approx(hidden_states.double().sum(0).numpy(), abs=700 * 2**-25)


def test_a_large_compiled_step_keeps_every_row_only_for_a_mean(llama, heads):
    settings = CPU | {"max_num_batched_tokens": 2500, "max_num_seqs": 8}
    prompts = [random_prompt(400 + index, index) for index in range(6)]
    with LLM(llama.model, enable_prefix_caching=False, **settings) as llm:
        for params in (LAST, MEAN):
            requests = [(prompt, CLASSIFY, heads.guard.lora) for prompt in prompts[1:]]
            with mock.patch.object(model_runner, "start_pooling", wraps=start_pooling) as spy:
                first, *rest = run(llm, (prompts[0], params, heads.embedder.lora), *requests)
            assert [call.kwargs["is_by_sample"] for call in spy.call_args_list] == [params is LAST]
            heads.embedder.assert_embedded(first, params.pooling, normalize=False)
            for output in rest:
                heads.guard.assert_classified(output)


def test_beside_drafts(eager, llama, heads):
    draft = {"method": "draft_model", "model": str(llama.model), "num_speculative_tokens": 2}
    llm = eager(speculative_config=draft | {"adaptive": False}, max_num_seqs=8)
    check_beside_generation(llm, llama, heads)
    assert llm.speculation_stats[None].num_accepted_tokens > 0


def test_on_two_ranks(llama, heads, ranks_on_threads):  # noqa: F811
    with LLM(llama.model, compile=False, **TWO) as llm:
        check_beside_generation(llm, llama, heads)


def test_a_prompt_may_fill_max_model_len(eager, heads):
    llm = eager(max_model_len=128, max_num_batched_tokens=50)
    heads.guard.assert_classified(*llm.classify(random_prompt(128), lora_request=heads.guard.lora))
    with pytest.raises(RequestError, match="129 tokens, which does not fit within max_model_len"):
        llm.embed(random_prompt(129))


def test_an_adapter_is_asked_only_for_its_own_task(llama, heads):
    llm, prompt = llama.engine(), random_prompt(3)
    for call, lora, message in [
        (llm.generate, heads.guard.lora, "'guard' cannot generate, since it is a SEQ_CLS"),
        (llm.generate, heads.embedder.lora, "'embedder' cannot generate.*use embed"),
        (llm.classify, llama.loras[0], "'r8' cannot classify, since it has no head"),
        (llm.classify, None, "the base model cannot classify"),
        (llm.classify, heads.embedder.lora, "'embedder' cannot classify"),
        (llm.embed, heads.guard.lora, "'guard' cannot embed.*use classify"),
        (functools.partial(llm.embed, pooling="cls"), None, "pooling must be 'last' or 'mean'"),
        (functools.partial(llm.embed, normalize="no"), None, "normalize must be True or False"),
        (llm.embed, [None, None], "lora_request has 2 entries for 1 prompt"),
    ]:
        with pytest.raises(RequestError, match=message):
            call(prompt, lora_request=lora)
    assert not llm.llm_engine.has_unfinished_requests()


def test_an_overflow_ends_only_its_own_request(eager, llama, heads, tmp_path):
    broken = make_head(llama.model, tmp_path / "broken", 106).lora
    edit_tensors(broken.lora_path, lambda tensors: {k: t * 1e25 for k, t in tensors.items()})
    loras = [heads.embedder.lora, broken, broken]
    prompts = [random_prompt(length) for length in (30, 5, 250)]
    good, *bad = eager().embed(prompts, lora_request=loras, pooling="mean")
    heads.embedder.assert_embedded(good, "mean")
    for output in bad:
        assert (output.outputs.finish_reason, output.outputs.embedding) == ("error", [])
        assert "NaN or infinity with adapter 'broken'" in output.outputs.stop_reason


def test_a_step_that_fails_ends_only_the_request_at_fault(eager, heads):
    def fail_for_the_guard(poolings, *arguments, **options):
        if any(each.classifier for each in poolings):
            raise ZeroDivisionError
        return start_pooling(poolings, *arguments, **options)

    requests = [(random_prompt(330), MEAN, heads.embedder.lora), ([7], CLASSIFY, heads.guard.lora)]
    with mock.patch.object(model_runner, "start_pooling", fail_for_the_guard):
        mean, failed = run(eager(), *requests)
    heads.embedder.assert_embedded(mean, "mean", normalize=False)
    assert (failed.outputs.finish_reason, failed.outputs.logits) == ("error", [])


def test_asyncio_tasks_share_the_steps_and_a_cancelled_one_is_aborted(llama, heads):
    async def scenario(engine):
        await engine.pause_generation()
        prompts = [random_prompt(130), random_prompt(4)]
        calls = [
            engine.classify(prompts, lora_request=[heads.guard.lora, heads.reward.lora]),
            engine.embed(prompts[0], lora_request=heads.embedder.lora, pooling="mean"),
            engine.embed(prompts),
        ]
        *tasks, cancelled = map(asyncio.create_task, calls)
        core = engine._loop.core  # noqa: SLF001
        for num_waiting in (5, 3):
            while core.stats().num_requests_waiting != num_waiting:
                await asyncio.sleep(0.01)
            cancelled.cancel()
        await engine.resume_generation()
        with pytest.raises(RequestError, match="cannot classify"):
            await engine.classify(prompts)
        return await asyncio.gather(*tasks)

    async def main():
        async with AsyncLLM(llama.model, compile=False, **CPU) as engine:
            return await asyncio.wait_for(scenario(engine), 60)

    (guard, reward), (mean,) = asyncio.run(main())
    heads.guard.assert_classified(guard)
    heads.reward.assert_classified(reward)
    heads.embedder.assert_embedded(mean, "mean")


WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
WIDE |= {"max_position_embeddings": 4096, "initializer_range": 0.02}
ON_A_GPU = {"skip_tokenizer_init": True, "dtype": "bfloat16", "max_num_seqs": 40, "max_loras": 8}
ON_A_GPU |= {"max_lora_rank": 32, "kv_cache_memory_bytes": 2**28, "max_num_batched_tokens": 2500}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    model = make_model(folder / "model", **WIDE)
    guard = make_head(model, folder / "guard", 1, num_labels=40)
    return SimpleNamespace(model=model, guard=guard, embedder=make_head(model, folder / "e", 2))


def numbers(output):
    return getattr(output.outputs, "logits", None) or output.outputs.embedding


@pytest.mark.gpu
def test_on_a_gpu_the_error_is_at_most_twice_pefts_own_in_every_kind_of_graph(wide):
    kinds = [(CLASSIFY, wide.guard), (LAST, wide.embedder), (MEAN, wide.embedder)]

    def reference(head, params, token_ids, dtype):
        model = head.peft_model.to("cuda")
        for parameter in model.parameters():  # and not RoPE's frequencies
            parameter.data = parameter.data.to(dtype)
        with torch.no_grad():
            found = model(input_ids=torch.tensor([token_ids], device="cuda"))
        if params is CLASSIFY:
            return found.logits[0].float().cpu()
        return pooled(found.last_hidden_state[0].float(), params.pooling, False).cpu()

    cases = []
    with LLM(wide.model, enable_prefix_caching=False, **ON_A_GPU) as llm:
        # A full graph, a piecewise one, the largest with and without a mean, and several chunks.
        for length, count in [(1, 3), (60, 3), (1200, 2), (800, 3), (2700, 3)]:
            prompts = [random_prompt(length, seed) for seed in range(count)]
            requests = [(p, k, h.lora) for p, (k, h) in zip(prompts, kinds, strict=False)]
            outputs = run(llm, *requests, ([7], SamplingParams(max_tokens=3), None))
            cases += zip(kinds, outputs[:-1], strict=False)
    exact, rounded = (
        [reference(head, params, out.prompt_token_ids, dtype) for (params, head), out in cases]
        for dtype in (torch.float32, torch.bfloat16)
    )
    for (_, output), expected, pefts in zip(cases, exact, rounded, strict=True):
        assert (torch.tensor(numbers(output)) - expected).norm() <= 2 * (pefts - expected).norm()


@pytest.mark.gpu
def test_on_a_gpu_a_batch_invariant_head_follows_neither_the_batch_nor_the_chunks(wide):
    prompt = random_prompt(700)
    own = [(CLASSIFY, wide.guard.lora), (LAST, wide.embedder.lora), (MEAN, wide.embedder.lora)]
    found = set()
    with LLM(wide.model, batch_invariant=True, **ON_A_GPU) as llm:
        for seed, length in enumerate([1, 77, 1900, 2333, 3000]):
            if seed % 2:
                llm.reset_prefix_cache()
            other = (random_prompt(length, seed + 1), SamplingParams(max_tokens=4), None)
            _, *outputs = run(llm, other, *((prompt, *kind) for kind in own))
            found.add(tuple(tuple(numbers(output)) for output in outputs))
    assert len(found) == 1
