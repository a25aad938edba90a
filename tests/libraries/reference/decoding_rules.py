"""What transformers' greedy `generate` picks from a tiny model's logits, under each config."""

import json

import numpy as np
import torch
import transformers

WORDS, STEPS = 12, 20
SIZES = {"vocab_size": WORDS, "d_model": 8, "init_std": 1.0, "pad_token_id": 1, "bos_token_id": 0}
SIZES |= {"eos_token_id": 2, "decoder_start_token_id": 3}
for side in "encoder", "decoder":
    SIZES |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 8}
TOKENS = {key: value for key, value in SIZES.items() if key.endswith("token_id")}
RULES = {
    "plain": {},
    "forced": {"forced_bos_token_id": 5, "forced_eos_token_id": 2, "min_length": 30},
    "ends": {"eos_token_id": [2, 4, 5, 6, 7, 8, 9], "min_new_tokens": 6, "min_length": 12},
    "short": {"eos_token_id": [2, 4, 5, 6, 7, 8, 9], "min_length": 9},
    "bad_words": {"bad_words_ids": [[2], [4], *([n, n] for n in range(WORDS)), [5, 6, 5]]},
    "ngrams": {"no_repeat_ngram_size": 2, "min_new_tokens": 15},
    "copies": {"encoder_no_repeat_ngram_size": 1},
    "penalty": {"repetition_penalty": 3.0, "min_new_tokens": 15},
    "suppressed": {"suppress_tokens": [4, 5], "begin_suppress_tokens": list(range(1, WORDS))},
    "after_bos": {"forced_bos_token_id": 5, "begin_suppress_tokens": list(range(1, WORDS))},
}
OLD = {"no_timestamps_token_id": 11}
NEW = OLD | {"lang_to_id": {"<|en|>": 6, "<|hi|>": 7, "<|de|>": 8}, "is_multilingual": True}
NEW |= {"task_to_id": {"translate": 9, "transcribe": 10}}
PROMPTS = {
    "detected": NEW | {"forced_decoder_ids": [[1, None], [2, 10]]},
    "bare": NEW,
    "named": NEW | {"language": "Hindi", "forced_decoder_ids": [[1, 6], [2, 9]]},
    "token": NEW | {"language": "<|de|>", "task": "translate"},
    "task": NEW | {"task": "translate"},
    "old": OLD | {"forced_decoder_ids": [[1, 8], [2, 9], [3, 11]]},
    "english": OLD | {"is_multilingual": False, "forced_decoder_ids": [[1, 11]]},
}


def configure(model, folder, settings):
    folder.mkdir()
    (folder / "generation_config.json").write_text(json.dumps(TOKENS | settings))
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    # transformers 5 leaves this key out when it loads the file, and follows it if it is set.
    model.generation_config.forced_decoder_ids = settings.get("forced_decoder_ids")


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    config = transformers.BartConfig(**SIZES, forced_eos_token_id=None)
    model = transformers.BartForConditionalGeneration(config).eval()
    source = torch.tensor([[0, 4, 5, 6, 7, 8, 9]])
    for case, settings in RULES.items():
        configure(model, folder / case, settings)
        options = {"output_logits": True, "return_dict_in_generate": True}
        result = model.generate(source, max_new_tokens=STEPS, **options)
        logits, tokens = torch.cat(result.logits), result.sequences[0]
        np.savez(folder / case / "wanted.npz", logits=logits, tokens=tokens, source=source)
    config = transformers.WhisperConfig(**SIZES, max_source_positions=4, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    features = torch.randn(1, config.num_mel_bins, 8)
    logits = model(features, decoder_input_ids=torch.tensor([[3]])).logits[0, -1]
    for case, settings in PROMPTS.items():
        configure(model, folder / case, settings)
        result = model.generate(features, max_new_tokens=1, return_dict_in_generate=True)
        np.savez(folder / case / "wanted.npz", logits=logits, tokens=result.sequences[0, 1:-1])
