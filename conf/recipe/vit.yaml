# timm's ViTs, and other models that take a centre crop with pixels scaled to [-1, 1].
# For Hugging Face's ViT, use recipe auto.
resize: crop
default_size: [224, 224]
crop_fraction: 0.875  # for 224 pixels, the short side is first scaled to 256
interpolation: bicubic
mean: [0.5]
std: [0.5]
