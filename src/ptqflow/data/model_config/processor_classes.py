"""The defaults of the image processors that ptqflow reproduces, as of transformers 5.27.

Each class's entry lists all the keys that the class reads. tests/libraries checks every entry.
"""

from typing import Any

HALVES = {"image_mean": 0.5, "image_std": 0.5}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# `resample` is Pillow's number for a filter.
BICUBIC = {"resample": 3}
RGB = {"do_convert_rgb": True}
# With this setting, a single number in `size` is the shorter side, and not both sides.
SHORT = {"default_to_square": False}

RESCALES = {"do_convert_rgb": False, "do_rescale": True, "rescale_factor": 1 / 255}
RESIZES = RESCALES | {"do_resize": True, "size": None, "default_to_square": True, "resample": 2}
NORMALIZES = RESIZES | HALVES | {"do_normalize": True}
MAY_CROP = {"do_center_crop": False, "crop_size": None}
CROPS = {"do_center_crop": True, "crop_size": 224}
MAY_PAD = {"do_pad": False, "pad_size": None}
PLAIN = NORMALIZES | MAY_CROP | MAY_PAD

CLIP_LIKE = PLAIN | CLIP | BICUBIC | RGB | SHORT | CROPS | {"size": 224}
MOBILENET = NORMALIZES | SHORT | CROPS | {"size": 256}
DETECTOR = NORMALIZES | IMAGENET | SHORT | MAY_PAD
DETR = DETECTOR | {"size": 800, "max_size": 1333, "do_pad": True}
MASKFORMER = DETECTOR | {"size": {"shortest_edge": 800, "longest_edge": 1333}, "max_size": None}
MASKFORMER |= {"size_divisor": 32, "do_pad": True}
DPT = NORMALIZES | BICUBIC | MAY_CROP | {"size": 384, "keep_aspect_ratio": False}
DPT |= {"ensure_multiple_of": 1, "do_pad": False, "size_divisor": 1}
TIPS = PLAIN | RGB | {"size": 448, "do_normalize": False}

# The keys are class names, in lower case and without "ImageProcessor".
DEFAULTS: dict[str, dict[str, Any]] = {
    "beit": NORMALIZES | BICUBIC | CROPS | {"size": 224, "do_center_crop": False},
    "bit": CLIP_LIKE,
    "blip": PLAIN | CLIP | BICUBIC | RGB | {"size": 384},
    "chineseclip": CLIP_LIKE,
    "clip": CLIP_LIKE,
    "conditionaldetr": DETR,
    "convnext": NORMALIZES | BICUBIC | SHORT | {"size": 384, "crop_pct": 0.875},
    "deformabledetr": DETR,
    "deit": PLAIN | BICUBIC | CROPS | {"size": 256},
    "depthpro": NORMALIZES | {"size": 1536},
    "detr": DETR,
    "dinov3vit": NORMALIZES | IMAGENET | MAY_CROP | {"size": 224},
    "dpt": DPT,
    "efficientnet": NORMALIZES | BICUBIC | {"size": 346, "do_center_crop": False, "crop_size": 289}
    | {"include_top": True, "rescale_offset": False},
    "glpn": RESCALES | {"do_resize": True, "resample": 2, "size_divisor": 32},
    "groundingdino": DETR,
    "levit": PLAIN | IMAGENET | BICUBIC | SHORT | CROPS | {"size": 224},
    "mask2former": MASKFORMER,
    "maskformer": MASKFORMER,
    "mobilenetv1": MOBILENET | MAY_PAD,
    "mobilenetv2": MOBILENET,
    "mobilevit": RESIZES | BICUBIC | SHORT | CROPS
    | {"size": 224, "crop_size": 256, "do_flip_channel_order": True},
    "owlvit": PLAIN | CLIP | BICUBIC | RGB | {"size": 768, "crop_size": 768},
    "poolformer": PLAIN | IMAGENET | BICUBIC | SHORT | CROPS | {"size": 224, "crop_pct": 0.9},
    "pvt": PLAIN | IMAGENET | BICUBIC | {"size": 224},
    "rfdetr": DETR,
    "rtdetr": DETECTOR | {"size": {"height": 640, "width": 640}, "do_normalize": False},
    "sam": PLAIN | IMAGENET | RGB | {"size": {"longest_edge": 1024}, "do_pad": True}
    | {"pad_size": 1024},
    "sam2": PLAIN | IMAGENET | RGB | {"size": 1024},
    "sam3": PLAIN | RGB | {"size": 1008},
    "segformer": NORMALIZES | IMAGENET | {"size": 512},
    "siglip": PLAIN | BICUBIC | RGB | SHORT | {"size": {"height": 224, "width": 224}},
    "swin2sr": RESCALES | {"do_pad": True, "size_divisor": 8},
    "textnet": NORMALIZES | IMAGENET | RGB | SHORT | {"size": 640, "size_divisor": 32},
    "tipsv2": TIPS,
    "tipsv2dpt": TIPS,
    "vit": PLAIN | {"size": 224},
    "yolos": DETR,
}  # fmt: skip

# Some published config files have these keys. Their class never reads them, so they are ignored.
LEFTOVERS = {
    "blip": ("size_divisor",),
    "mask2former": ("_max_size",),
    "maskformer": ("_max_size",),
    "mobilevit": ("do_flip_channels",),
    "owlvit": ("rescale",),
    "poolformer": ("do_resize_and_center_crop",),
}

# The model types that use each class, for files that do not name their class.
MODEL_TYPES = {
    "beit": "data2vec-vision",
    "bit": "dinov2 focalnet hiera pixio",
    "clip": "aimv2 aimv2_vision_model altclip git groupvit metaclip_2 mlcd",
    "convnext": "convnextv2 cvt regnet resnet",
    "deformabledetr": "lw_detr",
    "detr": "table-transformer",
    "dpt": "depth_anything",
    "efficientnet": "align",
    "mobilevit": "mobilevitv2",
    "pvt": "pvt_v2",
    "rtdetr": "deimv2",
    "sam": "sam_hq",
    "segformer": "upernet",
    "vit": "clipseg dinat ijepa mgp-str swiftformer swin swinv2 trocr vit_mae vit_msn",
}
