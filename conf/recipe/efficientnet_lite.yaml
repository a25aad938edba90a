# EfficientNet-Lite.
resize: crop
default_size: [224, 224]
crop_fraction: 0.875  # for 224 pixels, the short side is first scaled to 256
size_rounding: torchvision
interpolation: bicubic
divisor: 1
mean: [127]
std: [128]
