# The embedded Fashion-MNIST example.
resize: stretch
color: grey
mean: [0.286]
std: [0.353]
