"""Usage: loaders.py export FOLDER, or loaders.py run REQUESTS.json RESULTS.json FOLDER...

Runs in the environment `loaders`, which has Optimum and onnxruntime-genai.
"""

# ruff: noqa: E402
import json
import os
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
# These come with the borrowed PyTorch, and do not load beside this transformers.
sys.modules.update(torchvision=None, timm=None, sentence_transformers=None)

import numpy as np
import onnxruntime_genai as og
import soundfile
import torch
import transformers
from optimum import onnxruntime as optimum
from optimum.exporters.onnx import onnx_export_from_model

NEW_TOKENS = 8


def export(folder):
    """Export a BART and a Llama with random weights, into folders that have their tokenizers."""
    torch.manual_seed(0)
    shared = {"vocab_size": 256, "max_position_embeddings": 128, "eos_token_id": 1}
    shared |= {"pad_token_id": 0, "bos_token_id": 2}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    bart = transformers.BartConfig(
        d_model=64, init_std=0.15, forced_eos_token_id=1, **sizes, **shared
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    llama = transformers.LlamaConfig(initializer_range=0.15, **sizes, **shared)
    for name, model, task in [
        ("bart", transformers.BartForConditionalGeneration(bart), "text2text-generation"),
        ("llama", transformers.LlamaForCausalLM(llama), "text-generation"),
    ]:
        options = {"task": f"{task}-with-past", "do_validation": False}
        onnx_export_from_model(model.eval(), Path(folder, name), **options)


def run_genai(folder, texts):
    model, results = og.Model(str(folder)), []
    for text in texts:
        generator = og.Generator(model, og.GeneratorParams(model))
        generator.append_tokens(og.Tokenizer(model).encode(text))
        steps = [generator.get_logits().ravel()]
        for _ in range(NEW_TOKENS - 1):
            generator.append_tokens([20 + len(steps)])
            steps.append(generator.get_logits().ravel())
        results.append(steps)
    return results


def run_optimum(folder, texts, recordings):
    """Generate for a padded batch, always taking the same tokens, and return the logits."""
    config = transformers.AutoConfig.from_pretrained(folder)
    prepare = transformers.AutoProcessor.from_pretrained(folder)
    if config.model_type == "whisper":
        sounds = [soundfile.read(path)[0] for path in recordings]
        inputs = dict(prepare(sounds, sampling_rate=16000, return_tensors="pt"), language="en")
        kind = optimum.ORTModelForSpeechSeq2Seq
    elif config.model_type == "bert":
        model = optimum.ORTModelForFeatureExtraction.from_pretrained(folder)
        return model(**prepare(texts, padding=True, return_tensors="np")).last_hidden_state
    else:
        prepare.padding_side = "right" if config.is_encoder_decoder else "left"
        prepare.pad_token = prepare.pad_token or prepare.eos_token
        inputs = prepare(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        is_alone = not config.is_encoder_decoder
        kind = optimum.ORTModelForCausalLM if is_alone else optimum.ORTModelForSeq2SeqLM
    steps = []

    def force(ids, scores):
        steps.append(scores.clone().nan_to_num(neginf=0).numpy())
        return torch.eye(scores.shape[1])[20 + len(steps)].expand_as(scores)

    processors = transformers.LogitsProcessorList([force])
    kind.from_pretrained(folder).generate(
        **inputs, max_new_tokens=NEW_TOKENS, logits_processor=processors
    )
    assert len(steps) == NEW_TOKENS
    return steps


def run(requests, results, *folders):
    texts, recordings = json.loads(Path(requests).read_bytes())
    found = {}
    for folder in map(Path, folders):
        is_genai = (folder / "genai_config.json").exists()
        values = run_genai(folder, texts) if is_genai else run_optimum(folder, texts, recordings)
        found[str(folder)] = np.ravel(values).tolist()
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    {"export": export, "run": run}[sys.argv[1]](*sys.argv[2:])
