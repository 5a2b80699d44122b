import pytest

from compiled_lora import LLM, LoRARequest
from tests.models import Oracle, make_adapter, scored

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.slow
def test_an_adapter_on_attention_experts_and_router_matches_peft(tmp_path):
    parameters = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    settings = {"r": 3, "target_modules": ["q_proj", "v_proj"], "target_parameters": parameters}
    lora = LoRARequest("all", 1, make_adapter(MODEL, tmp_path, strength=0.003, **settings))
    prompts = ["The capital of France is", "A mixture of experts sends each token to"]
    with LLM(MODEL, dtype="float32", max_model_len=256, kv_cache_memory_bytes=2**27) as llm:
        outputs = llm.generate(prompts * 2, scored(), lora_request=[lora, None, None, lora])
        assert llm.compile_stats.fusions["gate_gemm"] == 2
    oracle = Oracle(MODEL)
    for output in outputs:
        oracle.assert_matches(output)
