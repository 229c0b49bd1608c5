# InsightFace's ArcFace ResNet-100 (glintr100.onnx), named as its `iresnet100`. It is good for every layout:
#   weightport convert glintr100.onnx -c arcface-r100 --layout keras -o r100.h5
# Layers are selected by position, so weight and node names do not matter. A `batchnorm` is restored
# where the export folded it, and just named where it did not.
layout: pytorch
batchnorm_epsilon: 1e-5
expect: {conv: 103, prelu: 50, linear: 1}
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
  conv#17: {name: layer2.4.conv1, batchnorm_before: layer2.4.bn1, batchnorm: layer2.4.bn2, bias: false}
  prelu#8: layer2.4.prelu
  conv#18: {name: layer2.4.conv2, batchnorm: layer2.4.bn3, bias: false}
  conv#19: {name: layer2.5.conv1, batchnorm_before: layer2.5.bn1, batchnorm: layer2.5.bn2, bias: false}
  prelu#9: layer2.5.prelu
  conv#20: {name: layer2.5.conv2, batchnorm: layer2.5.bn3, bias: false}
  conv#21: {name: layer2.6.conv1, batchnorm_before: layer2.6.bn1, batchnorm: layer2.6.bn2, bias: false}
  prelu#10: layer2.6.prelu
  conv#22: {name: layer2.6.conv2, batchnorm: layer2.6.bn3, bias: false}
  conv#23: {name: layer2.7.conv1, batchnorm_before: layer2.7.bn1, batchnorm: layer2.7.bn2, bias: false}
  prelu#11: layer2.7.prelu
  conv#24: {name: layer2.7.conv2, batchnorm: layer2.7.bn3, bias: false}
  conv#25: {name: layer2.8.conv1, batchnorm_before: layer2.8.bn1, batchnorm: layer2.8.bn2, bias: false}
  prelu#12: layer2.8.prelu
  conv#26: {name: layer2.8.conv2, batchnorm: layer2.8.bn3, bias: false}
  conv#27: {name: layer2.9.conv1, batchnorm_before: layer2.9.bn1, batchnorm: layer2.9.bn2, bias: false}
  prelu#13: layer2.9.prelu
  conv#28: {name: layer2.9.conv2, batchnorm: layer2.9.bn3, bias: false}
  conv#29: {name: layer2.10.conv1, batchnorm_before: layer2.10.bn1, batchnorm: layer2.10.bn2, bias: false}
  prelu#14: layer2.10.prelu
  conv#30: {name: layer2.10.conv2, batchnorm: layer2.10.bn3, bias: false}
  conv#31: {name: layer2.11.conv1, batchnorm_before: layer2.11.bn1, batchnorm: layer2.11.bn2, bias: false}
  prelu#15: layer2.11.prelu
  conv#32: {name: layer2.11.conv2, batchnorm: layer2.11.bn3, bias: false}
  conv#33: {name: layer2.12.conv1, batchnorm_before: layer2.12.bn1, batchnorm: layer2.12.bn2, bias: false}
  prelu#16: layer2.12.prelu
  conv#34: {name: layer2.12.conv2, batchnorm: layer2.12.bn3, bias: false}

  conv#35: {name: layer3.0.conv1, batchnorm_before: layer3.0.bn1, batchnorm: layer3.0.bn2, bias: false}
  prelu#17: layer3.0.prelu
  conv#36: {name: layer3.0.conv2, batchnorm: layer3.0.bn3, bias: false, expect: {kernel_shape: [3, 3], strides: [2, 2]}}
  conv#37: {name: layer3.0.downsample.0, batchnorm: layer3.0.downsample.1, bias: false, expect: {kernel_shape: [1, 1]}}
  conv#38: {name: layer3.1.conv1, batchnorm_before: layer3.1.bn1, batchnorm: layer3.1.bn2, bias: false}
  prelu#18: layer3.1.prelu
  conv#39: {name: layer3.1.conv2, batchnorm: layer3.1.bn3, bias: false}
  conv#40: {name: layer3.2.conv1, batchnorm_before: layer3.2.bn1, batchnorm: layer3.2.bn2, bias: false}
  prelu#19: layer3.2.prelu
  conv#41: {name: layer3.2.conv2, batchnorm: layer3.2.bn3, bias: false}
  conv#42: {name: layer3.3.conv1, batchnorm_before: layer3.3.bn1, batchnorm: layer3.3.bn2, bias: false}
  prelu#20: layer3.3.prelu
  conv#43: {name: layer3.3.conv2, batchnorm: layer3.3.bn3, bias: false}
  conv#44: {name: layer3.4.conv1, batchnorm_before: layer3.4.bn1, batchnorm: layer3.4.bn2, bias: false}
  prelu#21: layer3.4.prelu
  conv#45: {name: layer3.4.conv2, batchnorm: layer3.4.bn3, bias: false}
  conv#46: {name: layer3.5.conv1, batchnorm_before: layer3.5.bn1, batchnorm: layer3.5.bn2, bias: false}
  prelu#22: layer3.5.prelu
  conv#47: {name: layer3.5.conv2, batchnorm: layer3.5.bn3, bias: false}
  conv#48: {name: layer3.6.conv1, batchnorm_before: layer3.6.bn1, batchnorm: layer3.6.bn2, bias: false}
  prelu#23: layer3.6.prelu
  conv#49: {name: layer3.6.conv2, batchnorm: layer3.6.bn3, bias: false}
  conv#50: {name: layer3.7.conv1, batchnorm_before: layer3.7.bn1, batchnorm: layer3.7.bn2, bias: false}
  prelu#24: layer3.7.prelu
  conv#51: {name: layer3.7.conv2, batchnorm: layer3.7.bn3, bias: false}
  conv#52: {name: layer3.8.conv1, batchnorm_before: layer3.8.bn1, batchnorm: layer3.8.bn2, bias: false}
  prelu#25: layer3.8.prelu
  conv#53: {name: layer3.8.conv2, batchnorm: layer3.8.bn3, bias: false}
  conv#54: {name: layer3.9.conv1, batchnorm_before: layer3.9.bn1, batchnorm: layer3.9.bn2, bias: false}
  prelu#26: layer3.9.prelu
  conv#55: {name: layer3.9.conv2, batchnorm: layer3.9.bn3, bias: false}
  conv#56: {name: layer3.10.conv1, batchnorm_before: layer3.10.bn1, batchnorm: layer3.10.bn2, bias: false}
  prelu#27: layer3.10.prelu
  conv#57: {name: layer3.10.conv2, batchnorm: layer3.10.bn3, bias: false}
  conv#58: {name: layer3.11.conv1, batchnorm_before: layer3.11.bn1, batchnorm: layer3.11.bn2, bias: false}
  prelu#28: layer3.11.prelu
  conv#59: {name: layer3.11.conv2, batchnorm: layer3.11.bn3, bias: false}
  conv#60: {name: layer3.12.conv1, batchnorm_before: layer3.12.bn1, batchnorm: layer3.12.bn2, bias: false}
  prelu#29: layer3.12.prelu
  conv#61: {name: layer3.12.conv2, batchnorm: layer3.12.bn3, bias: false}
  conv#62: {name: layer3.13.conv1, batchnorm_before: layer3.13.bn1, batchnorm: layer3.13.bn2, bias: false}
  prelu#30: layer3.13.prelu
  conv#63: {name: layer3.13.conv2, batchnorm: layer3.13.bn3, bias: false}
  conv#64: {name: layer3.14.conv1, batchnorm_before: layer3.14.bn1, batchnorm: layer3.14.bn2, bias: false}
  prelu#31: layer3.14.prelu
  conv#65: {name: layer3.14.conv2, batchnorm: layer3.14.bn3, bias: false}
  conv#66: {name: layer3.15.conv1, batchnorm_before: layer3.15.bn1, batchnorm: layer3.15.bn2, bias: false}
  prelu#32: layer3.15.prelu
  conv#67: {name: layer3.15.conv2, batchnorm: layer3.15.bn3, bias: false}
  conv#68: {name: layer3.16.conv1, batchnorm_before: layer3.16.bn1, batchnorm: layer3.16.bn2, bias: false}
  prelu#33: layer3.16.prelu
  conv#69: {name: layer3.16.conv2, batchnorm: layer3.16.bn3, bias: false}
  conv#70: {name: layer3.17.conv1, batchnorm_before: layer3.17.bn1, batchnorm: layer3.17.bn2, bias: false}
  prelu#34: layer3.17.prelu
  conv#71: {name: layer3.17.conv2, batchnorm: layer3.17.bn3, bias: false}
  conv#72: {name: layer3.18.conv1, batchnorm_before: layer3.18.bn1, batchnorm: layer3.18.bn2, bias: false}
  prelu#35: layer3.18.prelu
  conv#73: {name: layer3.18.conv2, batchnorm: layer3.18.bn3, bias: false}
  conv#74: {name: layer3.19.conv1, batchnorm_before: layer3.19.bn1, batchnorm: layer3.19.bn2, bias: false}
  prelu#36: layer3.19.prelu
  conv#75: {name: layer3.19.conv2, batchnorm: layer3.19.bn3, bias: false}
  conv#76: {name: layer3.20.conv1, batchnorm_before: layer3.20.bn1, batchnorm: layer3.20.bn2, bias: false}
  prelu#37: layer3.20.prelu
  conv#77: {name: layer3.20.conv2, batchnorm: layer3.20.bn3, bias: false}
  conv#78: {name: layer3.21.conv1, batchnorm_before: layer3.21.bn1, batchnorm: layer3.21.bn2, bias: false}
  prelu#38: layer3.21.prelu
  conv#79: {name: layer3.21.conv2, batchnorm: layer3.21.bn3, bias: false}
  conv#80: {name: layer3.22.conv1, batchnorm_before: layer3.22.bn1, batchnorm: layer3.22.bn2, bias: false}
  prelu#39: layer3.22.prelu
  conv#81: {name: layer3.22.conv2, batchnorm: layer3.22.bn3, bias: false}
  conv#82: {name: layer3.23.conv1, batchnorm_before: layer3.23.bn1, batchnorm: layer3.23.bn2, bias: false}
  prelu#40: layer3.23.prelu
  conv#83: {name: layer3.23.conv2, batchnorm: layer3.23.bn3, bias: false}
  conv#84: {name: layer3.24.conv1, batchnorm_before: layer3.24.bn1, batchnorm: layer3.24.bn2, bias: false}
  prelu#41: layer3.24.prelu
  conv#85: {name: layer3.24.conv2, batchnorm: layer3.24.bn3, bias: false}
  conv#86: {name: layer3.25.conv1, batchnorm_before: layer3.25.bn1, batchnorm: layer3.25.bn2, bias: false}
  prelu#42: layer3.25.prelu
  conv#87: {name: layer3.25.conv2, batchnorm: layer3.25.bn3, bias: false}
  conv#88: {name: layer3.26.conv1, batchnorm_before: layer3.26.bn1, batchnorm: layer3.26.bn2, bias: false}
  prelu#43: layer3.26.prelu
  conv#89: {name: layer3.26.conv2, batchnorm: layer3.26.bn3, bias: false}
  conv#90: {name: layer3.27.conv1, batchnorm_before: layer3.27.bn1, batchnorm: layer3.27.bn2, bias: false}
  prelu#44: layer3.27.prelu
  conv#91: {name: layer3.27.conv2, batchnorm: layer3.27.bn3, bias: false}
  conv#92: {name: layer3.28.conv1, batchnorm_before: layer3.28.bn1, batchnorm: layer3.28.bn2, bias: false}
  prelu#45: layer3.28.prelu
  conv#93: {name: layer3.28.conv2, batchnorm: layer3.28.bn3, bias: false}
  conv#94: {name: layer3.29.conv1, batchnorm_before: layer3.29.bn1, batchnorm: layer3.29.bn2, bias: false}
  prelu#46: layer3.29.prelu
  conv#95: {name: layer3.29.conv2, batchnorm: layer3.29.bn3, bias: false}

  conv#96: {name: layer4.0.conv1, batchnorm_before: layer4.0.bn1, batchnorm: layer4.0.bn2, bias: false}
  prelu#47: layer4.0.prelu
  conv#97: {name: layer4.0.conv2, batchnorm: layer4.0.bn3, bias: false, expect: {kernel_shape: [3, 3], strides: [2, 2]}}
  conv#98: {name: layer4.0.downsample.0, batchnorm: layer4.0.downsample.1, bias: false, expect: {kernel_shape: [1, 1]}}
  conv#99: {name: layer4.1.conv1, batchnorm_before: layer4.1.bn1, batchnorm: layer4.1.bn2, bias: false}
  prelu#48: layer4.1.prelu
  conv#100: {name: layer4.1.conv2, batchnorm: layer4.1.bn3, bias: false}
  conv#101: {name: layer4.2.conv1, batchnorm_before: layer4.2.bn1, batchnorm: layer4.2.bn2, bias: false}
  prelu#49: layer4.2.prelu
  conv#102: {name: layer4.2.conv2, batchnorm: layer4.2.bn3, bias: false}

  linear#0: {name: fc, batchnorm_before: bn2, batchnorm: features, bias: true}
