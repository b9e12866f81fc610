"""A frozen ResNet-18 with a new head. The layer names are those of timm's published weights."""

import torch
from torch import nn
from torch.nn import functional

SIDE = 64
IMAGENET_MEAN, IMAGENET_SD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
    ..., None, None
]


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(
        outputs
    )


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3)
        self.downsample = nn.Sequential(
            *(convolution(inputs, outputs, 1, stride) if stride > 1 else ())
        )

    def forward(self, x):
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (self.downsample(x) + change).relu()


class Grader(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, 2)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Residual(max(64, width // 2), width), Residual(width, width))
            for width in (64, 128, 256, 512)
        )
        self.head = nn.Linear(512, outputs)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images):
        x = functional.interpolate(images, SIDE, mode="bilinear")
        x = self.bn1(self.conv1((x - IMAGENET_MEAN.to(x)) / IMAGENET_SD.to(x))).relu()
        x = self.layer4(self.layer3(self.layer2(self.layer1(functional.max_pool2d(x, 3, 2, 1)))))
        # With features of norm 3, the default learning rate is stable, as for a linear model.
        return self.head(3 * functional.normalize(x.mean(dim=(2, 3))))
