"""Starts an engine and answers a batch: `python -m ... MODEL ADAPTER SETTINGS`. Prints JSON."""

import dataclasses
import json
import logging
import sys
from logging.handlers import BufferingHandler

from compiled_lora import LLM, LoRARequest, SamplingParams

ONLY_FOR_COMPILING = {"torch._inductor.lowering", "compiled_lora.compiler.trace"}


def main(model, adapter, settings):
    log = BufferingHandler(capacity=1000)
    logging.getLogger("compiled_lora.compiler").addHandler(log)
    llm = LLM(model, skip_tokenizer_init=True, **json.loads(settings))
    prompts = [{"prompt_token_ids": list(range(3, 3 + length))} for length in (1, 150, 9)]
    lora = LoRARequest("adapter", 1, adapter)
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0)
    outputs = llm.generate(prompts, params, lora_request=[lora, lora, None], use_tqdm=False)
    answers = [(o.outputs[0].token_ids, o.outputs[0].cumulative_logprob) for o in outputs]
    report = {"answers": answers}
    report["unwanted imports"] = sorted(ONLY_FOR_COMPILING & sys.modules.keys())
    report["warnings"] = [record.getMessage() for record in log.buffer]
    print(json.dumps(dataclasses.asdict(llm.compile_stats) | report))


if __name__ == "__main__":
    main(*sys.argv[1:])
