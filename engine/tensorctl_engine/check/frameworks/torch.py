"""PyTorch."""

from tensorctl_engine.check.case import Status
from tensorctl_engine.check.cases.operand import ALL_DTYPES
from tensorctl_engine.check.dialect import GRADIENTS_BY_BACKWARD, Dialect, Surface
from tensorctl_engine.check.difference import LEFT_OPEN_BY_ALL, Difference, ids
from tensorctl_engine.check.framework import Framework

BY_DIM = ("mean", "sum", "prod", "amin", "amax", "argmin", "argmax", "any", "all", "nansum")

DIALECT = Dialect(
    call_list="torch.txt",
    tensor_type="torch.Tensor",
    surface=Surface(
        imports="import torch",
        namespaces=["torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special"],
        keywords={"axis=": "dim=", "axes=": "dim=", "keepdims=": "keepdim="},
        has_methods=True,
    ),
    gradients=GRADIENTS_BY_BACKWARD.format(
        module="torch", track="x.requires_grad_()", is_tracked="result.requires_grad"
    ),
    seed="torch.manual_seed(0)",
    lazy_modules=["torch.fx.experimental.symbolic_shapes"],
    differences=[
        *LEFT_OPEN_BY_ALL,
        Difference(
            ids("derivative", "ctc_loss nn_functional_ctc_loss"),
            "the gradient is for the output of log_softmax, as the docs ask",
        ),
        Difference(
            ids("derivative", "nn_functional_embedding"), "the row of padding_idx gets no gradient"
        ),
        Difference(ids("derivative", "polar"), "the docs leave a negative abs undefined"),
        Difference(
            ids("position", "fmod remainder", "subnormal-x1-*"),
            "the quotient overflows; the docs warn that a result may then overflow too",
            status=Status.WARN,
        ),
        Difference(
            ids("gradient", "median nanmedian", "broadcast-x0-*"),
            "the values tie, and the docs warn that any of them may then get the gradient",
            status=Status.WARN,
        ),
    ],
)

TORCH = Framework(
    name="torch",
    dialect=DIALECT,
    module="torch",
    imports="import torch",
    places={"cpu": 'torch.device("cpu")', "gpu": 'torch.device("cuda:{index}")'},
    dtypes=ALL_DTYPES,
    calls={
        "cards": "torch.cuda.device_count()",
        # `__dlpack__` refuses a tensor that is not on the current card.
        "enter:gpu": "torch.cuda.set_device({number})",
        "tensor": "torch.tensor({data}, device={place})",
        "to_bfloat16": "torch.tensor({data}, device={place}).bfloat16()",
        "to_float32": "{x}.float()",
        "read": "{x}.numpy(force=True)",
        "list:tolist": "{x}.tolist()",
        "typed:list": "torch.tensor([{value}], dtype=torch.{dtype}, device={place})",
        "typed:full": "torch.full([1], {value}, dtype=torch.{dtype}, device={place})",
        "make:empty": "torch.empty(0, device={place})",
        "make:sizes": "torch.zeros(2, 3, device={place})",
        "place_of": "{x}.device",
        # Not `is_initialized`, which choosing the card has already made true.
        "card_used": "any(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))",
        "fork": "",
        "share": "import torch.multiprocessing",
        "permute": "{x}.permute({axes})",
        "broadcast": "{x}.expand({shape})",
        "conjugate": "{x}.conj()",
        "negate": "{x}.conj().imag",
        "moveaxis": "torch.moveaxis({x}, {source}, {destination})",
        "keepdims": ", keepdim=True",
        **{f"reduce:{name}": f"torch.{name}({{x}}, dim={{axis}}{{keep}})" for name in BY_DIM},
        "reduce:nanmean": "torch.nanmean({x}, dim={axis}{keep})",
        "reduce:var": "torch.var({x}, dim={axis}, correction=0{keep})",
        "reduce:std": "torch.std({x}, dim={axis}, correction=0{keep})",
        "reduce:var_unbiased": "torch.var({x}, dim={axis}{keep})",
        "reduce:std_unbiased": "torch.std({x}, dim={axis}{keep})",
        "reduce:min": "torch.min({x}, dim={axis}{keep}).values",
        "reduce:max": "torch.max({x}, dim={axis}{keep}).values",
        "reduce:count_nonzero": "torch.count_nonzero({x}, dim={axis}{keep})",
        **{f"reduce_all:{name}": f"torch.{name}({{x}})" for name in ("min", "max", "prod")},
        "assign": "{x}[{index}] = {value}",
        "write:fill": "{x}.fill_(77)",
        "write:zero": "{x}.zero_()",
        "write:add": "{x}.add_({other})",
        "write:multiply": "{x}.mul_({other})",
        "write:scale": "{x}.mul_(2)",
        "write:negate": "{x}.neg_()",
        "write:clip": "{x}.clamp_(3, 5)",
        "write:masked_fill": "{x}.masked_fill_({mask}, 77)",
        "write:index_fill": "{x}.index_fill_(0, {index}, 77)",
        "write:index_add": "{x}.index_add_(0, {index}, {row})",
        "write:cumsum": "{x}.cumsum_(0)",
        "write:tril": "{x}.tril_()",
        "write:fill_diagonal": "{x}.fill_diagonal_(77)",
        "copy:copy_": "{x}.copy_({source})",
        "transfer:copy_": "{x}.copy_({source})",
        "move": "{x}.to({place})",
        "clone:clone": "{x}.clone()",
        "clone:contiguous": "{x}.contiguous()",
        "clone:deepcopy": "copy.deepcopy({x})",
        "dlpack:from": "torch.from_dlpack({x})",
        "roundtrip:to_itself": "torch.from_dlpack({x})",
        "roundtrip:capsule": "torch.from_dlpack(torch.to_dlpack({x}))",
    },
    takes_one_axis=("min", "max", "prod"),
    differences=[
        Difference("*/mean-*", "mean takes floats and complex numbers", "could not infer output"),
        Difference("create/ndarray-reversed", "negative strides are refused", "is negative"),
        Difference(
            "*/min-* */max-* */prod-*",
            "min, max and prod take one axis",
            r"invalid combination of arguments - got \(Tensor, .*dim=tuple",
        ),
        Difference(
            "*/count_nonzero-*",
            "count_nonzero has no keepdim",
            r"invalid combination of arguments - got \(Tensor, .*keepdim=bool",
        ),
        Difference(
            "process/pickle-*-uint16 process/pickle-*-uint32 process/pickle-*-uint64",
            "the docs promise only limited support for this dtype",
            "UntypedStorage' has no attribute 'dtype'",
            Status.WARN,
        ),
    ],
)
