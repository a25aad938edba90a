"""What transformers, timm and Ultralytics feed a model, for a few pictures of noise."""

import contextlib
import json

import numpy as np
import timm.data
import transformers
from PIL import Image
from ultralytics.data.augment import LetterBox, classify_transforms

SIZES = [(97, 130), (203, 151), (75, 341)]
FOLLOWED = """Beit Bit Blip ChineseCLIP CLIP ConditionalDetr ConvNext DeformableDetr DeiT DepthPro
Detr DINOv3ViT DPT EfficientNet GLPN GroundingDino Levit Mask2Former MaskFormer MobileNetV1
MobileNetV2 MobileViT OwlViT PoolFormer Pvt RfDetr RTDetr Sam Sam2 Sam3 Segformer Siglip Swin2SR
TextNet Tipsv2 Tipsv2Dpt ViT Yolos""".split()
REFUSED = """Donut ImageGPT Llava Nougat Owlv2 Perceiver Pix2Struct Qwen2VL Siglip2 SuperPoint
VideoMAE Vilt VitMatte VitPose ZoeDepth""".split()
# Each is tried on every class, whether the class reads its keys or not.
CHANGES = [
    {"size": 40},
    {"size": [40, 56]},
    {"size": {"height": 42, "width": 42}},
    {"size": {"shortest_edge": 41}},
    {"size": {"shortest_edge": 48, "longest_edge": 100}},
    {"size": {"longest_edge": 65}},
    {"size": {"max_height": 49, "max_width": 61}},
    {"size": 48, "max_size": 90},
    {"size": {"max_height": 48, "max_width": 48}, "do_pad": True, "pad_size": [48, 64]},
    {"size": {"shortest_edge": 32, "longest_edge": 64}, "do_pad": True, "pad_size": 64},
    {"size": {"height": 32, "width": 32}, "do_pad": True, "pad_size": 64},
    {"do_pad": True, "size_divisor": 14},
    {"do_pad": False},
    {"do_resize": False},
    {"do_center_crop": False},
    {"do_center_crop": True, "crop_size": 33},
    {"do_center_crop": True, "crop_size": {"height": 30, "width": 71}},
    {"crop_pct": 0.8},
    {"default_to_square": False, "size": 40},
    {"default_to_square": True, "size": 40},
    {"keep_aspect_ratio": True, "ensure_multiple_of": 14},
    {"ensure_multiple_of": 14},
    *({"resample": number} for number in range(6)),
    {"do_rescale": False},
    {"rescale_factor": 1 / 127.5, "rescale_offset": True, "include_top": False},
    {"do_normalize": False},
    {"do_normalize": True, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.6, 0.5, 0.4]},
    {"do_flip_channel_order": False},
    {"do_flip_channel_order": True},
    {"do_convert_rgb": True},
]
TIMM = [
    {"num_classes": 2},
    {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bilinear"},
    {"input_size": [3, 64, 64], "crop_pct": 1.0, "crop_mode": "squash", "std": [0.5] * 3},
    {"input_size": [3, 64, 64], "crop_pct": 1.15},
    {"input_size": [3, 48, 80], "crop_pct": 0.9},
    {"input_size": [3, 48, 80], "crop_mode": "squash", "interpolation": "lanczos"},
    {"input_size": [3, 64, 64], "test_input_size": [3, 64, 64], "test_crop_pct": 1.0},
    {"input_size": [3, 64, 64], "crop_mode": "border"},
    {"input_size": [3, 64, 64], "interpolation": "hamming"},
]


def write(folder):
    random, pictures = np.random.default_rng(0), []
    for number, size in enumerate([*SIZES, (60, 50)]):
        pixels = random.integers(0, 256, (*size, 3 if size in SIZES else 4), np.uint8)
        pictures.append(Image.fromarray(pixels))
        pictures[-1].save(folder / f"{number}.png")
    transformers.logging.set_verbosity_error()
    cases, tensors = [], {}
    for case, results in (
        *from_transformers(pictures, folder),
        *from_timm(pictures[:-1]),
        *from_ultralytics(pictures[:-1]),
    ):
        case["shapes"] = [shape for shape, _ in results]
        tensors[str(len(cases))] = np.float32([value for _, own in results for value in own])
        cases.append(case)
    (folder / "cases.json").write_text(json.dumps(cases))
    np.savez(folder / "tensors.npz", **tensors)


def sampled(tensor):
    """Its shape, and about 2,000 values of a large one. In noise, any of them shows a shift."""
    tensor = np.asarray(tensor, np.float32)
    return tensor.shape, tensor.ravel()[:: tensor.size // 2000 | 1].copy()


def from_transformers(pictures, folder):
    def results(processor):
        chosen = pictures if processor.do_convert_rgb else pictures[:-1]
        return [sampled(processor(p, return_tensors="pt")["pixel_values"][0]) for p in chosen]

    for kind in FOLLOWED + REFUSED:
        cls = getattr(transformers, f"{kind}ImageProcessor")
        saved = json.loads(cls().to_json_string())
        case = {"kind": kind, "config": saved, "is_default": True}
        yield case, results(cls()) if kind in FOLLOWED else []
        for change in CHANGES if kind in FOLLOWED else []:
            config = shrunk(saved) | change
            # Some classes cannot take some of the changes.
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RuntimeError):
                got = results(cls.from_dict(config))
                yield {"kind": kind, "config": config, "changed": list(change)}, got
    processor = transformers.SamProcessor(transformers.SamImageProcessor(image_mean=[0.3] * 3))
    processor.save_pretrained(folder / "nested")
    yield {"kind": "nested"}, results(processor.image_processor)


def shrunk(config):
    """With smaller sizes, to be quick."""
    keys = config.keys() & {"size", "crop_size", "pad_size"}
    return config | {key: {k: side // 8 for k, side in config[key].items()} for key in keys}


def from_timm(pictures):
    for config in TIMM:
        transform = timm.data.create_transform(**timm.data.resolve_data_config(None, config, "-"))
        yield {"kind": "timm", "config": config}, [sampled(transform(p)) for p in pictures]


def from_ultralytics(pictures):
    from ultralytics.models.rtdetr import RTDETRPredictor
    from ultralytics.models.yolo.depth import DepthPredictor
    from ultralytics.models.yolo.detect import DetectionPredictor
    from ultralytics.models.yolo.semantic import SemanticSegmentationPredictor

    for size in [64, 64], [96, 160]:
        for metadata, predictor in (
            ({"task": "detect", "head": "Detect"}, DetectionPredictor),
            ({"task": "detect", "head": "RTDETRDecoder"}, RTDETRPredictor),
            ({"task": "semantic"}, SemanticSegmentationPredictor),
            ({"task": "depth"}, DepthPredictor),
        ):
            boxed = LetterBox(size, scale_fill=predictor.scale_fill)
            got = [boxed(image=np.asarray(p)).transpose(2, 0, 1) / 255 for p in pictures]
            case = {"kind": "ultralytics", "metadata": metadata | {"imgsz": size}}
            yield case, list(map(sampled, got))
        case = {"kind": "ultralytics", "metadata": {"task": "classify", "imgsz": size}}
        yield case, [sampled(classify_transforms(size)(p)) for p in pictures]
