"""Starts an engine and answers a batch: `python -m ... MODEL ADAPTER SETTINGS`. Prints JSON."""

import dataclasses
import json
import sys

from compiled_lora import LLM, LoRARequest, SamplingParams


def main(model, adapter, settings):
    llm = LLM(model, skip_tokenizer_init=True, **json.loads(settings))
    prompts = [{"prompt_token_ids": list(range(3, 3 + length))} for length in (1, 150, 9)]
    lora = LoRARequest("adapter", 1, adapter)
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0)
    outputs = llm.generate(prompts, params, lora_request=[lora, lora, None], use_tqdm=False)
    answers = [(o.outputs[0].token_ids, o.outputs[0].cumulative_logprob) for o in outputs]
    report = {"answers": answers, "imported Inductor": "torch._inductor.lowering" in sys.modules}
    print(json.dumps(dataclasses.asdict(llm.compile_stats) | report))


if __name__ == "__main__":
    main(*sys.argv[1:])
