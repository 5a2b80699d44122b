"""A real model whose adapters recite given replies, so that a server's whole path can be tested.

Its layers add nothing, so each token decides the next. The base model ends at once. An adapter's
LoRA on the head holds its transitions, and a token stands for the end of each prompt it answers.
"""

import itertools

import peft
import torch
import transformers

from tests.replies.families import real_template, tokenizer_with_markers

CITY = '{"city": "Oslo"}'
ANSWER = "It is sunny."
HERMES = ["<tool_call>", f'\n{{"name": "weather", "arguments": {CITY}}}\n', "</tool_call>"]
THOUGHT = "I should look."
QWEN_RESULT = "</tool_response><|im_end|>\n<|im_start|>assistant\n"

SCRIPTS = {
    "qwen2_5": [["?<|im_end|>\n<|im_start|>assistant\n", *HERMES], [QWEN_RESULT, ANSWER]],
    "qwen3": [
        ["?<|im_end|>\n<|im_start|>assistant\n", "<think>", THOUGHT, "</think>", "\n\n", *HERMES],
        [QWEN_RESULT, ANSWER],
    ],
    "qwen3_5_think": [
        [
            "?<|im_end|>\n<|im_start|>assistant\n<think>\n",
            *(THOUGHT, "</think>", "\n\n", "<tool_call>"),
            "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n",
            "</tool_call>",
        ],
        [f"{QWEN_RESULT}<think>\n", f"Now I know.</think>\n\n{ANSWER}"],
    ],
    "llama3_1": [
        [
            "?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
            *("<|python_tag|>", f'{{"name": "weather", "parameters": {CITY}}}', "<|eom_id|>", "!"),
        ],
        ['"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n', ANSWER],
    ],
    "gemma4": [
        [
            "?<turn|>\n<|turn>model\n",
            *("<|channel>", f"thought\n{THOUGHT}", "<channel|>", "<|tool_call>"),
            *('call:weather{city:<|"|>Oslo<|"|>}', "<tool_call|>", "<|tool_response>", "!"),
        ],
        ["}<tool_response|>", ANSWER],
    ],
    "mistral_nemo": [
        ["?[/INST]", "[TOOL_CALLS]", f'[{{"name": "weather", "arguments": {CITY}}}]'],
        ["[/TOOL_RESULTS]", ANSWER],
    ],
    "mistral_medium_3_5": [
        ["?[/INST]", "[THINK]", THOUGHT, "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", CITY],
        ["[/TOOL_RESULTS]", ANSWER],
    ],
    "gptoss": [
        [
            "?<|end|><|start|>assistant",
            *("<|channel|>", f"analysis<|message|>{THOUGHT}", "<|end|>", "<|start|>"),
            *("assistant to=functions.weather<|channel|>commentary ", "<|constrain|>", "json"),
            *("<|message|>", CITY, "<|call|>", "!"),
        ],
        ['"<|end|><|start|>assistant', f"<|channel|>final<|message|>{ANSWER}"],
    ],
}
"""By family, chains of tokens. One answers a question with a call, and one a tool's result."""


def make_scripted(folder):
    """The model's folder. Under `folder / "adapters"`, each family has one with its template."""
    tokenizer = tokenizer_with_markers()
    pieces = [piece for chains in SCRIPTS.values() for chain in chains for piece in chain]
    new = [piece for piece in pieces if piece not in tokenizer.get_vocab()]
    tokenizer.add_tokens([transformers.AddedToken(piece, normalized=False) for piece in new])
    size = -(-len(tokenizer) // 64) * 64
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=32,
        max_position_embeddings=4096,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    for linear in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        linear.weight.zero_()
    model.lm_head.weight.zero_()[tokenizer.eos_token_id] = 1
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")

    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=16, target_modules=["lm_head"])
    )
    down, up = (
        each["default"].weight.data for each in (model.lm_head.lora_A, model.lm_head.lora_B)
    )
    for family, chains in SCRIPTS.items():
        down.zero_(), up.zero_()
        ids = map(tokenizer.convert_tokens_to_ids, chains)
        for rank, (token, following) in enumerate(itertools.chain(*map(itertools.pairwise, ids))):
            down[rank, token], up[following, rank] = 1, 3
        adapted.save_pretrained(folder / "adapters" / family, save_embedding_layers=False)
        (folder / "adapters" / family / "chat_template.jinja").write_text(real_template(family))
    return folder / "model"
