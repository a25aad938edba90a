# Most classifiers from torchvision and timm.
resize: crop
default_size: [224, 224]
crop_fraction: 0.875  # for 224 pixels, the short side is first scaled to 256
size_rounding: torchvision
interpolation: bicubic
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
