# InsightFace's ArcFace ResNet-50 (w600k_r50.onnx), named as its `iresnet50`. It is good for every layout:
#   weightport convert w600k_r50.onnx -c arcface-r50 --layout keras -o r50.h5
# Layers are selected by position, so weight and node names do not matter. A `batchnorm` is restored
# where the export folded it, and just named where it did not.
layout: pytorch
batchnorm_epsilon: 1e-5
expect: {conv: 53, prelu: 25, linear: 1}
layers:
  conv#0: {name: conv1, batchnorm: bn1, bias: false}
  prelu#0: prelu

  conv#1: {name: layer1.0.conv1, batchnorm_before: layer1.0.bn1, batchnorm: layer1.0.bn2, bias: false}
  prelu#1: layer1.0.prelu
  conv#2: {name: layer1.0.conv2, batchnorm: layer1.0.bn3, bias: false, expect: {kernel_shape: [3, 3], strides: [2, 2]}}
  conv#3: {name: layer1.0.downsample.0, batchnorm: layer1.0.downsample.1, bias: false, expect: {kernel_shape: [1, 1]}}
  conv#4: {name: layer1.1.conv1, batchnorm_before: layer1.1.bn1, batchnorm: layer1.1.bn2, bias: false}
  prelu#2: layer1.1.prelu
  conv#5: {name: layer1.1.conv2, batchnorm: layer1.1.bn3, bias: false}
  conv#6: {name: layer1.2.conv1, batchnorm_before: layer1.2.bn1, batchnorm: layer1.2.bn2, bias: false}
  prelu#3: layer1.2.prelu
  conv#7: {name: layer1.2.conv2, batchnorm: layer1.2.bn3, bias: false}

  conv#8: {name: layer2.0.conv1, batchnorm_before: layer2.0.bn1, batchnorm: layer2.0.bn2, bias: false}
  prelu#4: layer2.0.prelu
  conv#9: {name: layer2.0.conv2, batchnorm: layer2.0.bn3, bias: false, expect: {kernel_shape: [3, 3], strides: [2, 2]}}
  conv#10: {name: layer2.0.downsample.0, batchnorm: layer2.0.downsample.1, bias: false, expect: {kernel_shape: [1, 1]}}
  conv#11: {name: layer2.1.conv1, batchnorm_before: layer2.1.bn1, batchnorm: layer2.1.bn2, bias: false}
  prelu#5: layer2.1.prelu
  conv#12: {name: layer2.1.conv2, batchnorm: layer2.1.bn3, bias: false}
  conv#13: {name: layer2.2.conv1, batchnorm_before: layer2.2.bn1, batchnorm: layer2.2.bn2, bias: false}
  prelu#6: layer2.2.prelu
  conv#14: {name: layer2.2.conv2, batchnorm: layer2.2.bn3, bias: false}
  conv#15: {name: layer2.3.conv1, batchnorm_before: layer2.3.bn1, batchnorm: layer2.3.bn2, bias: false}
  prelu#7: layer2.3.prelu
  conv#16: {name: layer2.3.conv2, batchnorm: layer2.3.bn3, bias: false}

  conv#17: {name: layer3.0.conv1, batchnorm_before: layer3.0.bn1, batchnorm: layer3.0.bn2, bias: false}
  prelu#8: layer3.0.prelu
  conv#18: {name: layer3.0.conv2, batchnorm: layer3.0.bn3, bias: false, expect: {kernel_shape: [3, 3], strides: [2, 2]}}
  conv#19: {name: layer3.0.downsample.0, batchnorm: layer3.0.downsample.1, bias: false, expect: {kernel_shape: [1, 1]}}
  conv#20: {name: layer3.1.conv1, batchnorm_before: layer3.1.bn1, batchnorm: layer3.1.bn2, bias: false}
  prelu#9: layer3.1.prelu
  conv#21: {name: layer3.1.conv2, batchnorm: layer3.1.bn3, bias: false}
  conv#22: {name: layer3.2.conv1, batchnorm_before: layer3.2.bn1, batchnorm: layer3.2.bn2, bias: false}
  prelu#10: layer3.2.prelu
  conv#23: {name: layer3.2.conv2, batchnorm: layer3.2.bn3, bias: false}
  conv#24: {name: layer3.3.conv1, batchnorm_before: layer3.3.bn1, batchnorm: layer3.3.bn2, bias: false}
  prelu#11: layer3.3.prelu
  conv#25: {name: layer3.3.conv2, batchnorm: layer3.3.bn3, bias: false}
  conv#26: {name: layer3.4.conv1, batchnorm_before: layer3.4.bn1, batchnorm: layer3.4.bn2, bias: false}
  prelu#12: layer3.4.prelu
  conv#27: {name: layer3.4.conv2, batchnorm: layer3.4.bn3, bias: false}
  conv#28: {name: layer3.5.conv1, batchnorm_before: layer3.5.bn1, batchnorm: layer3.5.bn2, bias: false}
  prelu#13: layer3.5.prelu
  conv#29: {name: layer3.5.conv2, batchnorm: layer3.5.bn3, bias: false}
  conv#30: {name: layer3.6.conv1, batchnorm_before: layer3.6.bn1, batchnorm: layer3.6.bn2, bias: false}
  prelu#14: layer3.6.prelu
  conv#31: {name: layer3.6.conv2, batchnorm: layer3.6.bn3, bias: false}
  conv#32: {name: layer3.7.conv1, batchnorm_before: layer3.7.bn1, batchnorm: layer3.7.bn2, bias: false}
  prelu#15: layer3.7.prelu
  conv#33: {name: layer3.7.conv2, batchnorm: layer3.7.bn3, bias: false}
  conv#34: {name: layer3.8.conv1, batchnorm_before: layer3.8.bn1, batchnorm: layer3.8.bn2, bias: false}
  prelu#16: layer3.8.prelu
  conv#35: {name: layer3.8.conv2, batchnorm: layer3.8.bn3, bias: false}
  conv#36: {name: layer3.9.conv1, batchnorm_before: layer3.9.bn1, batchnorm: layer3.9.bn2, bias: false}
  prelu#17: layer3.9.prelu
  conv#37: {name: layer3.9.conv2, batchnorm: layer3.9.bn3, bias: false}
  conv#38: {name: layer3.10.conv1, batchnorm_before: layer3.10.bn1, batchnorm: layer3.10.bn2, bias: false}
  prelu#18: layer3.10.prelu
  conv#39: {name: layer3.10.conv2, batchnorm: layer3.10.bn3, bias: false}
  conv#40: {name: layer3.11.conv1, batchnorm_before: layer3.11.bn1, batchnorm: layer3.11.bn2, bias: false}
  prelu#19: layer3.11.prelu
  conv#41: {name: layer3.11.conv2, batchnorm: layer3.11.bn3, bias: false}
  conv#42: {name: layer3.12.conv1, batchnorm_before: layer3.12.bn1, batchnorm: layer3.12.bn2, bias: false}
  prelu#20: layer3.12.prelu
  conv#43: {name: layer3.12.conv2, batchnorm: layer3.12.bn3, bias: false}
  conv#44: {name: layer3.13.conv1, batchnorm_before: layer3.13.bn1, batchnorm: layer3.13.bn2, bias: false}
  prelu#21: layer3.13.prelu
  conv#45: {name: layer3.13.conv2, batchnorm: layer3.13.bn3, bias: false}

  conv#46: {name: layer4.0.conv1, batchnorm_before: layer4.0.bn1, batchnorm: layer4.0.bn2, bias: false}
  prelu#22: layer4.0.prelu
  conv#47: {name: layer4.0.conv2, batchnorm: layer4.0.bn3, bias: false, expect: {kernel_shape: [3, 3], strides: [2, 2]}}
  conv#48: {name: layer4.0.downsample.0, batchnorm: layer4.0.downsample.1, bias: false, expect: {kernel_shape: [1, 1]}}
  conv#49: {name: layer4.1.conv1, batchnorm_before: layer4.1.bn1, batchnorm: layer4.1.bn2, bias: false}
  prelu#23: layer4.1.prelu
  conv#50: {name: layer4.1.conv2, batchnorm: layer4.1.bn3, bias: false}
  conv#51: {name: layer4.2.conv1, batchnorm_before: layer4.2.bn1, batchnorm: layer4.2.bn2, bias: false}
  prelu#24: layer4.2.prelu
  conv#52: {name: layer4.2.conv2, batchnorm: layer4.2.bn3, bias: false}

  linear#0: {name: fc, batchnorm_before: bn2, batchnorm: features, bias: true}
