# timm's ViTs, and other models that take a crop, from -1 to 1. Hugging Face's ViT needs auto.
resize: crop
default_size: [224, 224]
crop_fraction: 0.875  # for 224 pixels, the short side is first scaled to 256
interpolation: bicubic
mean: [0.5]
std: [0.5]
