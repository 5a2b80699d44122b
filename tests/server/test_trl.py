"""TRL's asynchronous GRPO, with its own classes, against a real server."""

import itertools
import queue
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.models import load_base, perturb
from tests.server.conftest import serving
from tests.tiny_tokenizers import byte_level

grpo = pytest.importorskip("trl.trainer.async_grpo_trainer")
accelerate = pytest.importorskip("accelerate")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")

TEMPERATURE = 0.7
LORA = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}


@pytest.fixture(scope="module")
def server(text_model):
    """With the flags and variables that TRL asks of vLLM. Its clients send no key."""
    flags = ["--enable-lora", "--max-lora-rank", 8, "--max-loras", 6, "--metrics-prefix", "vllm:"]
    flags += ["--logprobs-mode", "processed_logprobs"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        with serving(text_model, *flags, has_key=False) as server:
            yield server


def arguments(server, folder, **changes):
    return grpo.AsyncGRPOConfig(
        output_dir=str(folder),
        vllm_server_base_url=server.url,
        vllm_server_timeout=60,
        use_cpu=True,
        bf16=False,
        report_to="none",
        temperature=TEMPERATURE,
        num_generations=4,
        max_completion_length=12,
        max_concurrent_rollouts=8,
        **changes,
    )


def prompts():
    chats = [[{"role": "user", "content": f"Count to {n}."}] for n in range(64)]
    return datasets.Dataset.from_dict({"prompt": chats})


def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 100 for ids in completion_ids]


def assert_drawn_from(policy, sample):
    """The server's log-probabilities, which TRL divides by, are the policy's at the temperature."""
    ids, is_drawn = torch.tensor(sample.input_ids).long(), sample.completion_mask[1:].astype(bool)
    with torch.no_grad():
        table = (policy(ids[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)[is_drawn]
    own = table.gather(1, ids[1:][is_drawn, None])[:, 0]
    assert sample.old_log_probs[1:][is_drawn] == pytest.approx(own.numpy(), abs=2e-3)
    top_ids, top_logprobs = (
        each[1:][is_drawn, :8] for each in (sample.sampler_ids, sample.sampler_log_probs)
    )
    expected = table.gather(1, torch.tensor(top_ids).long())
    assert top_logprobs == pytest.approx(expected.numpy(), abs=2e-3)


@pytest.mark.long
def test_its_rollouts_follow_each_version_of_the_policy(server, text_model, tmp_path):
    args, accelerator = (
        arguments(server, tmp_path, max_staleness=1),
        accelerate.Accelerator(cpu=True),
    )
    policy = peft.get_peft_model(load_base(text_model), peft.LoraConfig(**LORA)).eval()
    client = grpo.AsyncVLLMClient(server.url, timeout=60)
    client.wait_for_server_ready()
    assert grpo.select_adapter_sync(client.get_server_info(), policy, args)
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 512)
    assert client.get_world_size() == 1
    with pytest.raises(Exception, match=r"501.*train a LoRA adapter"):
        client.init_weight_transfer_engine({})

    worker = grpo.AsyncRolloutWorker(
        args,
        model_name="base",
        lora_name="policy",
        dataset=prompts(),
        reward_funcs=[low_ids],
        processing_class=byte_level(),
        eos_token_ids=[2],
    )
    trainer = SimpleNamespace(
        args=args,
        accelerator=accelerator,
        model=policy,
        model_version=0,
        rollout_worker=worker,
        vllm_client=client,
        _adapter_name="default",
        _lora_name="policy",
        _lora_dir=str(tmp_path),
    )
    try:
        for version in (1, 2, 3):
            perturb(policy)
            grpo.AsyncGRPOTrainer._sync_weight_lora(trainer, 0.0)  # noqa: SLF001
            if version == 1:
                worker.start()
            assert_drawn_from(policy, next_sample(worker, version))
    finally:
        worker.stop()
    assert [card.id for card in server.client.models.list()] == ["base", "policy-v2", "policy-v3"]
    assert "kv_cache_size_tokens=" in server.http.get("/metrics").text


def next_sample(worker, version):
    for _ in range(600):
        worker.check_health(60)
        try:
            sample = worker.rollout_buffer.get(timeout=0.1)
        except queue.Empty:
            continue
        if sample.model_version == version:
            return sample
    pytest.fail(f"no rollout came from version {version}")


def attend(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's function for sequences of several lengths, which TRL has only on a GPU."""
    outputs = []
    for rows, context in zip(*map(itertools.pairwise, (cu_seqlens_q, cu_seqlens_k)), strict=True):
        q = query[slice(*rows)].transpose(0, 1)
        k, v = (each[slice(*context)].transpose(0, 1) for each in (key, value))
        mask = torch.ones(q.shape[1], k.shape[1]).tril(k.shape[1] - q.shape[1]).bool()
        found = F.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(found.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.slow
def test_a_whole_run_raises_the_reward(server, text_model, tmp_path, monkeypatch):
    """The trainer's own two uses of a GPU have stand-ins. Its client is unchanged."""
    monkeypatch.setattr(
        grpo, "_flash_attn", lambda _: SimpleNamespace(flash_attn_varlen_func=attend)
    )
    monkeypatch.setattr(grpo, "get_peak_flops_per_device", lambda *_: None)
    settings = {"max_steps": 20, "learning_rate": 1e-2, "per_device_train_batch_size": 16}
    trainer = grpo.AsyncGRPOTrainer(
        model=str(text_model),
        reward_funcs=low_ids,
        args=arguments(server, tmp_path, save_strategy="no", max_staleness=2, **settings),
        train_dataset=prompts(),
        peft_config=peft.LoraConfig(**LORA),
    )
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 2e-3
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.2
