"""A fine-tune, whose norm is frozen if there is an argument. It prints what it has learned."""

import sys

import paddle
from paddle import nn

paddle.seed(0)
layers = {
    "conv": nn.Sequential(nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2)),
    "encoder": nn.TransformerEncoderLayer(8, 2, 16),
    "norm": nn.LayerNorm(8, weight_attr=nn.initializer.Uniform(0.5, 1.5)),
    "head": nn.Linear(8, 3),
}
model = nn.Sequential(*layers.items())
model.forward = lambda x: model.head(
    model.norm(model.encoder(model.conv(x).flatten(2).transpose([0, 2, 1])))[:, 0]
)
for parameter in model.norm.parameters():
    parameter.stop_gradient = len(sys.argv) > 1
optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
for _ in range(2):
    scores = paddle.concat([model(paddle.randn([2, 3, 8, 8])) for _ in range(2)])
    nn.functional.cross_entropy(scores, paddle.randint(0, 3, [4])).backward()
    optimizer.step()
    optimizer.clear_grad()
view = paddle.randn([4, 6])[1:, ::2]
view.copy_(paddle.randn([3, 3]), True)
view.add_(paddle.ones([3]))
view[0] = 2.0
print(view.tolist(), scores.tolist(), scores.argmax(1).tolist(), paddle.rand([2]).tolist())
