"""Small programs with and without a planted cause, for PyTorch and for Paddle.

`python cases.py FRAMEWORK FOLDER` watches each in turn, and leaves its files in FOLDER/NAME. A
comment `# born` marks the line that a finding must name.
"""

import importlib
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

NAME, FOLDER = sys.argv[1:3]
fw = importlib.import_module(NAME)
nn, IS_TORCH = fw.nn, NAME == "torch"
Module = nn.Module if IS_TORCH else nn.Layer
tensor = fw.from_numpy if IS_TORCH else fw.to_tensor
INF = float("inf")
CASES = {}


def case(*frameworks):
    def add(function):
        if NAME in frameworks:
            CASES[function.__name__] = function
        return function

    return add


both, torch_only = case("torch", "paddle"), case("torch")


class Apply(Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(Module):
    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), Apply(middle), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Clock:
    step = 0


def at(step, then, otherwise):
    return then if Clock.step == step else otherwise


def batch():
    return np.random.default_rng(Clock.step).normal(size=(8, 4)).astype("float32")


def optimizer_of(model, kind="SGD", rate=0.01, **settings):
    if IS_TORCH:
        return getattr(fw.optim, kind)(model.parameters(), rate, **settings)
    return getattr(fw.optimizer, kind)(rate, parameters=model.parameters(), **settings)


def clear(optimizer):
    optimizer.zero_grad() if IS_TORCH else optimizer.clear_grad()


def square(y):
    return (y * y).mean()


def train(model, loss=square, optimizer=None, steps=5):
    optimizer = optimizer or optimizer_of(model)
    for Clock.step in range(steps):
        clear(optimizer)
        loss(model(tensor(batch()))).backward()
        optimizer.step()


def softmax(x):
    return nn.functional.softmax(x, -1)


def narrow(x):
    return x.half() if IS_TORCH else x.astype("float16")


def wide(x):
    return x.float() if IS_TORCH else x.astype("float32")


def hidden(row=None):
    mask = np.triu(np.ones((8, 4), bool), 1)
    mask[[] if row is None else row] = True
    return tensor(mask)


@both
def masked_row():
    def attend(x):
        x = x.masked_fill(hidden(at(3, 7, None)), -INF)
        return nn.functional.softmax(x, -1)  # born

    train(Net(attend))


@both
def negative_root():
    train(Net(lambda x: (x * x + at(3, -100, 1)).sqrt()))  # born


@both
def quotient_by_zero():
    train(Net(lambda x: x / (x * 0 + at(3, 0, 1))))  # born


@both
def overflow_of_float16():
    train(Net(lambda x: wide(narrow(x * at(3, 1e6, 1)))))


@both
def logarithm_in_the_loss():
    def entropy(y):
        p = y * y * at(3, 0, 1)
        logs = p.log()
        return (p * logs).sum()  # born

    train(Net(), entropy)


@both
def infinite_loss():
    train(Net(), lambda y: (y * y * at(3, 0, 1)).log().mean())  # born


@torch_only
def loss_that_is_logged_and_skipped():
    model = Net()
    for Clock.step in range(5):
        loss = (square(model(tensor(batch()))) - at(3, 100, 0)).sqrt()  # born
        if np.isfinite(loss.item()):
            loss.backward()


@both
def validation_by_hand():
    model = Net()
    train(model, steps=3)
    with fw.no_grad():
        val_loss = (square(model(tensor(batch()))) - 100).sqrt()  # born
    print(val_loss)


@both
def validation_of_a_logarithm_of_zero():
    with fw.no_grad():
        probabilities = softmax(Net()(tensor(batch()))) * 0
        total = -probabilities.log().mean()  # born
    total.numpy()


@both
def validation_by_the_function_of_training():
    def error(y, labelled):
        return (y * y * labelled).sum() / labelled.sum()  # born

    model = Net()
    train(model, lambda y: error(y, fw.ones([8, 4])), steps=3)
    with fw.no_grad():
        float(error(model(tensor(batch())), fw.zeros([8, 4])))
    train(model)


@torch_only
def validation_over_no_labels():
    total_loss = 0
    with fw.no_grad():
        y = Net()(tensor(batch()))
        total_loss += y[y > 100].mean()  # born


@torch_only
def target_too_long_for_ctc():
    def loss(y):
        scores, target = y.log_softmax(-1)[:, None], fw.ones(1, 9, dtype=fw.long)
        return nn.functional.ctc_loss(scores, target, [8], [at(3, 9, 2)])  # born

    train(Net(), loss)


@torch_only
def gradient_that_a_fused_optimizer_takes():
    model = Net(lambda x: (x * x * at(3, 0, 1)).sqrt())  # born
    train(model, optimizer=optimizer_of(model, "AdamW", fused=True))


@torch_only
def validation_that_is_named_later():
    with fw.no_grad():
        root = (square(Net()(tensor(batch()))) - 100).sqrt()  # born
    val_loss = root
    val_loss.item()


@both
def scalar_that_may_be_a_metric():
    model = Net()
    with fw.no_grad():
        y = model(tensor(batch())) * 0
        float(y.sum() / y.abs().sum())  # born
    train(model)


@both
def healthy_scalars_that_are_dropped():
    with fw.no_grad():
        y = Net()(tensor(batch())) * 0
        val_loss = fw.nan_to_num(y.sum() / y.abs().sum())
        likelihood = y.abs().log().sum()
        loss_gained = INF - square(y)
        worst = -y.masked_fill(hidden(), -INF).min()
    print(float(val_loss), float(likelihood), float(loss_gained), float(worst))


@both
def validation_that_overflows():
    with fw.no_grad():
        val_loss = (square(Net()(tensor(batch()))) + 100).exp()  # born
    float(val_loss)


@both
def healthy_metric_that_is_nan():
    model = Net()
    train(model, steps=3)
    with fw.no_grad():
        y = model(tensor(batch()))
        chosen = wide(y > 100)
        val_loss, precision = square(y), chosen[0].sum() / chosen.sum()
    print(val_loss.item(), precision.item())


@torch_only
def no_labels():
    def loss(y):
        return nn.functional.cross_entropy(y, fw.full([8], at(3, -100, 1)))  # born

    train(Net(), loss)


@both
def root_of_zero_in_backward():
    def length(x):
        squares = x * x * at(3, 0, 1)
        return squares.sqrt()  # born

    model = Net(length)
    train(model, optimizer=optimizer_of(model, "Adam"))


@both
def dropped_but_differentiated():
    def root(x):
        shifted = x * x + at(3, -0.5, 1)
        roots = shifted.sqrt()  # born
        return fw.where(shifted > 0, roots, x)

    train(Net(root))


@both
def hook_on_a_gradient():
    def divide(gradient):
        return gradient / (gradient * 0 + at(3, 0, 1))  # born

    train(Net(lambda x: (x.register_hook(divide), x)[1]))


def adam_without_eps(**settings):
    model = Net(lambda x: x * 0)
    eps = {"eps" if IS_TORCH else "epsilon": 0.0}
    optimizer = optimizer_of(model, "Adam", **eps, **settings)
    square(model(tensor(batch()))).backward()
    return optimizer


@both
def optimizer_divides_by_zero():
    adam_without_eps().step()  # born


@torch_only
def foreach_optimizer_divides_by_zero():
    adam_without_eps(foreach=True).step()  # born


@torch_only
def fused_optimizer_divides_by_zero():
    adam_without_eps(fused=True).step()  # born


@torch_only
def optimizer_overflows():
    model = Net()
    optimizer = optimizer_of(model, momentum=0.9, rate=0.0)
    for Clock.step in range(5):
        clear(optimizer)
        model(tensor(batch()))
        (model.last.bias * 1.1e38).sum().backward()
        optimizer.step()  # born


@torch_only
def optimizer_whose_state_is_spoilt_later():
    model = Net()
    optimizer = optimizer_of(model, "Adam")
    train(model, optimizer=optimizer, steps=3)
    optimizer.state[model.last.bias]["exp_avg_sq"].fill_(-1)
    optimizer.step()  # born


@torch_only
def learning_rate_that_becomes_nan():
    model = Net()
    optimizer = optimizer_of(model)
    train(model, optimizer=optimizer, steps=3)
    optimizer.param_groups[0]["lr"] = np.nan
    optimizer.step()  # born


@torch_only
def optimizer_of_ones_own():
    class Signs(fw.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                signs = parameter.grad / parameter.grad.abs()  # born
                parameter.data.sub_(0.01 * signs)

    model = Net(lambda x: x * at(3, 0, 1))
    train(model, optimizer=Signs(model.parameters(), {}))


@torch_only
def in_an_optimizers_closure():
    model = Net()
    optimizer = optimizer_of(model)

    def closure():
        (square(model(tensor(batch()))) - at(3, 100, 0)).sqrt().backward()  # born

    for Clock.step in range(5):
        optimizer.step(closure=closure)


@torch_only
def update_by_hand_in_the_last_step():
    model = Net()
    for Clock.step in range(4):
        square(model(tensor(batch()))).backward()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad / at(3, 0, 1)  # born


@both
def nan_in_the_data():
    model = Net()
    for Clock.step in range(5):
        values = batch()
        values[2, 1] = at(3, np.nan, 0)
        model(tensor(values))  # born


@torch_only
def nan_from_a_data_loaders_worker():
    model, rows = Net(), np.ones((40, 4), "float32")
    rows[26, 1] = np.nan
    for x in fw.utils.data.DataLoader(rows, 8, num_workers=1):  # born
        model(x)


@both
def minus_infinity_in_the_data():
    values = batch()
    values[2, 1] = -INF
    nn.Linear(4, 1)(tensor(values))  # born


@torch_only
def nan_in_data_that_is_scaled_in_place():
    x = fw.frombuffer(bytearray(np.full(4, np.nan, "float32")), dtype=fw.float32)
    Net()(x.div_(255))  # born


@both
def nan_in_the_weights():
    spoil_and_call(Net())


@both
def nan_in_weights_that_are_loaded_later():
    model = Net()
    model(tensor(batch()))
    spoil_and_call(model)


def spoil_and_call(model):
    values = np.ones((4, 4), "float32")
    values[1, 2] = np.nan
    if IS_TORCH:
        model.last.weight.detach().numpy()[:] = values
    else:
        model.last.weight.set_value(values)
    model(tensor(batch()))


@both
def overflow_in_a_buffer():
    norm = nn.BatchNorm1d(4) if IS_TORCH else nn.BatchNorm1D(4)
    norm(tensor(batch() * 1e30))  # born


def train_scaled(model, scale, steps):
    optimizer = optimizer_of(model)
    scaler = fw.amp.GradScaler("cpu", scale) if IS_TORCH else enabled_scaler(scale)
    for Clock.step in range(steps):
        clear(optimizer)
        scaler.scale(square(model(tensor(batch())))).backward()
        scaler.step(optimizer)
        scaler.update()


def enabled_scaler(scale):
    """Paddle switches a scaler off on a CPU, though it has the kernels."""
    from unittest import mock

    gpu = mock.Mock(**{"_expected_place.is_gpu_place.return_value": True})
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer", return_value=gpu):
        scaler = fw.amp.GradScaler(init_loss_scaling=scale, decr_every_n_nan_or_inf=1)
    scaler._scale = scaler._scale.reshape([])  # its own message cannot print shape [1] in NumPy 2.4
    fw.amp.grad_scaler.amp_global_state().amp_dtype = "float16"
    return scaler


@both
def scaler_that_never_recovers():
    train_scaled(Net(lambda x: (x * 0).sqrt()), 4.0, 9)  # born


@both
def growth():
    class Growing(Net):
        def forward(self, x):
            return self.last(self.middle(self.first(x)) + x)

    model = Growing(lambda x: x * 3.0 ** max(0, Clock.step - 40))
    train(model, lambda y: wide(narrow(y)).mean(), optimizer_of(model, rate=0.0), 80)


@both
def on_another_thread():
    def serve():
        Net(lambda x: (x - 100).log())(tensor(batch()))  # born

    thread = threading.Thread(target=lambda: quietly(serve))
    thread.start()
    thread.join()


@both
def inside_a_checkpoint():
    if IS_TORCH:
        from torch.utils.checkpoint import checkpoint
    else:
        from paddle.distributed.fleet.utils import recompute as checkpoint

    class Thrifty(Net):
        def forward(self, x):
            kept = self.first(x)
            return checkpoint(self.middle, kept, use_reentrant=True, preserve_rng_state=False)

    train(Thrifty(lambda x: (x * x * at(3, 0, 1)).sqrt()))  # born


@torch_only
def accumulated_gradients():
    model = Net(lambda x: (x * x + at(3, -100, 1)).sqrt())  # born
    optimizer = optimizer_of(model)
    for Clock.step in range(5):
        for _ in range(4):
            square(model(tensor(batch()))).backward()
        optimizer.step()


@torch_only
def under_inference_mode():
    with fw.inference_mode():
        Net(lambda x: x.masked_fill(hidden(7), -INF).softmax(-1))(tensor(batch()))  # born


@torch_only
def inside_compiled_code():
    model = fw.compile(Net(lambda x: (x - 100).log()), backend=opaque_backend, fullgraph=True)
    model(tensor(batch()))  # born


@torch_only
def inside_a_compiled_step():
    model = Net(lambda x: (x + 100).log())
    optimizer = optimizer_of(model)

    @fw.compile(backend=opaque_backend)
    def step(x):
        loss = square(model(x))
        loss.backward()  # born
        optimizer.step()
        return loss

    for Clock.step in range(5):
        step(tensor(batch() * at(3, 1e4, 1)))


@torch_only
def from_a_compiled_function():
    model = Net(lambda x: (x - 100).log())
    fw.compile(lambda x: model(x), backend=opaque_backend, fullgraph=True)(tensor(batch()))  # born


@torch_only
def in_a_distribution():
    class Policy(Module):
        def forward(self, x):
            return fw.distributions.Normal((x - 100).sqrt(), 1, validate_args=False)  # born

    Policy()(tensor(batch()))


def opaque_backend(graph, examples):
    """Its operations are as far out of sight as Inductor's, and it needs no C++ compiler."""

    def run(*inputs):
        with fw._C._DisableTorchDispatch():
            return graph(*inputs)

    return run


@both
def healthy_masks():
    class Masked(Net):
        def forward(self, x):
            return super().forward(x).masked_fill(hidden(), -INF)

    model = Masked(lambda x: softmax(x.masked_fill(hidden(), -INF)))
    model.register_buffer("mask", fw.full([4], -INF))
    train(model, lambda y: square(softmax(y)))


@both
def healthy_stand_in_for_a_mask():
    Apply(lambda x: narrow(x.masked_fill(hidden(), -1e9)))(tensor(batch()))


@both
def healthy_logarithm_of_zero():
    Apply(lambda x: (x * 0).log())(tensor(batch()))


@both
def healthy_dropped_nan():
    train(Net(lambda x: fw.where(x > 0, x.detach().log(), x)))


@both
def healthy_clamped_overflow():
    Net(lambda x: wide(narrow(x * 1e6)).clip(-1, 1))(tensor(batch()))


@both
def healthy_skips():
    train_scaled(Net(lambda x: wide(narrow(x))), 2.0**24, 12)


@both
def healthy_frozen_and_unused_weights():
    model = Net()
    model.spare = nn.Linear(4, 4)
    if IS_TORCH:
        model.first.requires_grad_(False)
        model.spare.bias.data.fill_(np.nan)
    else:
        model.first.weight.stop_gradient = model.first.bias.stop_gradient = True
        model.spare.bias.set_value(np.full(4, np.nan, "float32"))
    train(model)


@both
def healthy_masked_losses():
    targets = batch()
    targets[0] = np.nan
    model, losses = Net(), nn.MSELoss(reduction="none")
    losses(model(tensor(batch())), tensor(targets))[1:].mean()


@torch_only
def healthy_unusual_tensors():
    def detour(x):
        fw.fft.fft(x).conj().abs().to(fw.float8_e4m3fn).float()
        fw.sparse.mm(x.detach().to_sparse(), x.detach().T)
        fw.ones(3, device="meta") + fw.ones(0).sum().item()
        fw.nested.nested_tensor([x.detach(), x.detach()[1:]]) * 2
        fw.quantize_per_tensor(x.detach(), 0.1, 0, fw.qint8).dequantize()
        fw.vmap(nn.Tanh())(x)
        fw.func.jacfwd(fw.sin)(x.detach())
        fw.jit.trace(nn.Tanh(), x.detach())
        fw.linalg.vector_norm(x, INF)
        return fw.cond(x.sum() > 0, fw.sin, fw.cos, (x.detach(),)) + x

    train(nn.Sequential(nn.LazyLinear(4), Net(detour)), steps=2)


@case("paddle")
def healthy_unusual_gradients():
    recurrent = nn.LSTM(4, 4)

    def detour(x):
        left, right = fw.split(x, 2, -1)
        x = fw.concat([right, left], -1) + fw.stack(x.unbind()) + fw.add_n([x, x])
        x = fw.einsum("ij,kj->ik", x, x[:4]) + recurrent(x[None])[0][0]
        x[fw.to_tensor([1, 2])] = x[0] * 2
        (slope,) = fw.grad(x.tanh().sum(), x, create_graph=True)
        return slope + x.topk(2)[0].mean() + x.sort() + x.detach() * x

    model = Net(detour)
    train(model, optimizer=optimizer_of(model, rate=0.0), steps=2)


def quietly(function):
    with suppress(SystemExit):
        function()


def main():
    sys.path.append(str(Path(__file__).parents[3] / "engine/tensorctl_engine/record"))
    from agent.events import Context
    from agent.hooks import Hooks
    from agent.listeners.watch import LISTENER

    for name in sys.argv[3:] or CASES:
        Clock.step = 0
        fw.manual_seed(0) if IS_TORCH else fw.seed(1)
        folder = os.path.join(FOLDER, name)
        os.mkdir(folder)
        with suppress(SystemExit), Hooks(NAME, LISTENER(Context(NAME, folder, {"saves": True}))):
            CASES[name]()


main()
