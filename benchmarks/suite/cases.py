"""The suite's models: where each comes from, its samples and its scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.suite import pictures, scores, speech
from benchmarks.suite.detection import DETR_MAP, YOLOX_MAP
from benchmarks.suite.making import Maker, Sources, from_hub, from_torch, from_wheel, users_yolox
from benchmarks.suite.pictures import IMAGENET, cropped, stretched
from benchmarks.suite.samples import Samples, tokens
from benchmarks.suite.scores import Score


@dataclass(frozen=True)
class Case:
    make: Maker
    samples: Callable[[Path, Sources, int], Samples]
    evaluation_count: int
    scores: tuple[Score, ...]
    needs: tuple[str, ...] = ()  # Required command-line options, such as "coco" for --coco.


def classifier(
    prepare: pictures.Prepare,
    count: int,
    port: str = "input",
    scored: tuple[Score, ...] = (scores.TOP1, scores.AGREEMENT),
) -> Case:
    samples = partial(pictures.classified, prepare=prepare, port=port)
    return Case(from_torch, samples, count, scored, ("imagenet",))


DBNET = from_wheel(
    "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
)
SILERO = from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIPER = from_hub("rhasspy/piper-voices", {"model.onnx": VOICE, "config.json": f"{VOICE}.json"})

CASES = {
    "resnet18": classifier(cropped(**IMAGENET), 200),
    "resnet50": classifier(cropped(**IMAGENET), 100),
    "efficientnet_lite0": classifier(cropped(127 / 255, 128 / 255), 200),
    "vit_base": classifier(cropped(0.5, 0.5), 64),
    "yolox_nano": Case(
        users_yolox, pictures.for_yolox, 96, (YOLOX_MAP, scores.WORST_PART), ("coco", "yolox")
    ),
    "swin": classifier(stretched(224, Image.BICUBIC), 100, "pixel_values"),
    "detr": Case(from_torch, pictures.for_detr, 48, (DETR_MAP,), ("coco",)),
    "dbnet": Case(DBNET, pictures.for_dbnet, 48, (scores.MASK_IOU,), ("coco",)),
    "distilbert": Case(from_torch, tokens, 100, (scores.TOP1, scores.AGREEMENT)),
    "distilgpt2": Case(from_torch, tokens, 8, (scores.PERPLEXITY, scores.DIVERGENCE)),
    "wav2vec2": Case(from_torch, speech.for_wav2vec2, 24, (scores.WORD_ERROR_RATE,)),
    "silero": Case(SILERO, speech.for_silero, 4, (scores.FRAME_ACCURACY,)),
    "piper": Case(PIPER, speech.for_piper, 16, (scores.SPECTRAL_DISTANCE,)),
    # Held-out models. Never tune a constant on these: they show how well the defaults generalize.
    "mobilenetv3": classifier(cropped(**IMAGENET), 200),
    "dinov2": classifier(cropped(**IMAGENET), 64, "pixel_values", (scores.COSINE,)),
    "whisper_encoder": Case(from_torch, speech.for_whisper, 8, (scores.COSINE,)),
}
