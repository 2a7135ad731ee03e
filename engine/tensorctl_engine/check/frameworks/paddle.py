"""PaddlePaddle, from 2.6."""

from tensorctl_engine.check.case import Status
from tensorctl_engine.check.cases.operand import ALL_DTYPES
from tensorctl_engine.check.dialect import GRADIENTS_BY_BACKWARD, Dialect, Surface
from tensorctl_engine.check.difference import LEFT_OPEN_BY_ALL, Difference, ids
from tensorctl_engine.check.framework import Framework

BY_AXIS = (
    *("mean", "sum", "prod", "min", "max", "amin", "amax", "argmin", "argmax", "any", "all"),
    *("nansum", "nanmean", "count_nonzero"),
)

DIALECT = Dialect(
    call_list="paddle.txt",
    tensor_type="paddle.Tensor",
    surface=Surface(
        imports="import paddle",
        namespaces=[
            *("paddle", "paddle.nn.functional", "paddle.linalg", "paddle.fft", "paddle.signal"),
            "paddle.geometric",
        ],
        keywords={"keepdims=": "keepdim="},
        has_methods=True,
    ),
    gradients=GRADIENTS_BY_BACKWARD.format(
        module="paddle", track="x.stop_gradient = False", is_tracked="not result.stop_gradient"
    ),
    seed="paddle.seed(0)",
    # Its own pool hands out old memory, which M_PERTURB does not reach.
    environment={"FLAGS_use_system_allocator": "1"},
    differences=[
        *LEFT_OPEN_BY_ALL,
        Difference(
            ids("derivative", "linalg_matrix_power", "*-b026010e")
            + " "
            + ids("derivative", "linalg_pinv", "*-1b4ccefc"),
            "the gradient is wrong for a general complex matrix, which the docs do not offer",
            status=Status.WARN,
        ),
        Difference(
            ids(
                "derivative", "nn_functional_cross_entropy nn_functional_softmax_with_cross_entropy"
            ),
            "the gradient is for soft labels that add up to 1, as the docs ask",
        ),
        Difference(
            ids("derivative", "nn_functional_sigmoid_focal_loss", "listed-x1-*"),
            "the label gets a part of its gradient; the docs do not promise it one",
            status=Status.WARN,
        ),
        Difference(
            ids("derivative", "scatter", "listed-x2-*"),
            "each update to one row gets the gradient; the docs leave open which of them is kept",
            status=Status.WARN,
        ),
        Difference(
            ids("degenerate", "conv2d nn_functional_conv2d lstsq linalg_lstsq", "shape-*"),
            "the docs give no shape for an empty kernel, or for the rank of an empty matrix",
            status=Status.WARN,
        ),
        Difference(
            ids("*", "as_complex"),
            "it refuses a last axis that is not contiguous, which its docs do not say",
            "Expected the stride of last dimension",
            Status.WARN,
        ),
        Difference(
            ids("out", "nonzero", "dense-*"),
            "out is not written with as_tuple, where the docs ask for one tensor",
            status=Status.WARN,
        ),
        Difference(
            ids("position", "logit rsqrt", "subnormal-*"),
            "a long tensor's subnormals are rounded away; the docs do not promise to keep them",
            status=Status.WARN,
        ),
        Difference(
            ids("degenerate", "linalg_cond", "empty-*"),
            "the dtype of an empty result differs for complex input, which the docs do not offer",
            status=Status.WARN,
            got="^dtype",
        ),
    ],
)

PADDLE = Framework(
    name="paddle",
    dialect=DIALECT,
    module="paddle",
    imports="import paddle",
    places={
        "cpu": "paddle.CPUPlace()",
        "gpu": "paddle.CUDAPlace({index})",
        "gpu_pinned": "paddle.CUDAPinnedPlace()",
    },
    dtypes=[dtype for dtype in ALL_DTYPES if dtype not in ("uint16", "uint32", "uint64")],
    calls={
        "cards": "paddle.device.cuda.device_count()",
        # `full` and `set_value` use the current place, which is the first card in a CUDA build.
        "enter:cpu": 'paddle.set_device("cpu")',
        "enter:gpu": 'paddle.set_device("gpu:{number}")',
        "enter:gpu_pinned": 'paddle.set_device("gpu:0")',
        "tensor": "paddle.to_tensor({data}, place={place})",
        "to_bfloat16": 'paddle.to_tensor({data}, place={place}).astype("bfloat16")',
        "to_float32": '{x}.astype("float32")',
        "read": "{x}.numpy()",
        "list:tolist": "{x}.tolist()",
        "typed:list": 'paddle.to_tensor([{value}], "{dtype}", place={place})',
        "typed:full": 'paddle.to_tensor(paddle.full([1], {value}, "{dtype}"), place={place})',
        "make:constructor": "paddle.Tensor({data}, place={place})",
        "place_of": "{x}.place",
        "card_used": (
            "any(map(paddle.device.cuda.max_memory_allocated, "
            "range(paddle.device.cuda.device_count())))"
        ),
        "fork": "",
        "share": "import paddle.incubate.multiprocessing",
        "permute": "{x}.transpose({axes})",
        "reverse": "{x}[::-1]",
        "broadcast": "{x}.expand({shape})",
        "moveaxis": "paddle.moveaxis({x}, {source}, {destination})",
        "keepdims": ", keepdim=True",
        **{f"reduce:{name}": f"paddle.{name}({{x}}, axis={{axis}}{{keep}})" for name in BY_AXIS},
        "reduce:var": "paddle.var({x}, axis={axis}, unbiased=False{keep})",
        "reduce:std": "paddle.std({x}, axis={axis}, unbiased=False{keep})",
        "reduce:var_unbiased": "paddle.var({x}, axis={axis}{keep})",
        "reduce:std_unbiased": "paddle.std({x}, axis={axis}{keep})",
        "assign": "{x}[{index}] = {value}",
        "write:fill": "{x}.fill_(77)",
        "write:zero": "{x}.zero_()",
        "write:add": "{x}.add_({other})",
        "write:multiply": "{x}.multiply_({other})",
        "write:scale": "{x}.scale_(2)",
        "write:negate": "{x}.neg_()",
        "write:clip": "{x}.clip_(3, 5)",
        "write:masked_fill": "{x}.masked_fill_({mask}, 77)",
        "write:index_fill": "{x}.index_fill_({index}, 0, 77)",
        "write:index_add": "{x}.index_add_({index}, 0, {row})",
        "write:cumsum": "{x}.cumsum_(0)",
        "write:tril": "{x}.tril_()",
        "write:fill_diagonal": "{x}.fill_diagonal_(77)",
        "copy:copy_": "{x}.copy_({source}, True)",
        "copy:assign": "paddle.assign({source}, output={x})",
        "copy:set_value": "{x}.set_value({source})",
        "upload:set_value_ndarray": "{x}.set_value({source})",
        "transfer:copy_": "{x}.copy_({source}, True)",
        "move": "paddle.to_tensor({x}, place={place})",
        "clone:clone": "{x}.clone()",
        "clone:contiguous": "{x}.contiguous()",
        "clone:to_tensor": "paddle.to_tensor({x}, place={place})",
        "clone:deepcopy": "copy.deepcopy({x})",
        "dlpack:from": "paddle.utils.dlpack.from_dlpack({x})",
        "dlpack:capsule_from": "paddle.utils.dlpack.from_dlpack({x}.__dlpack__())",
        "roundtrip:to_itself": "paddle.utils.dlpack.from_dlpack({x})",
        "roundtrip:capsule": "paddle.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack({x}))",
    },
    mean_keeps_integers=True,
    takes_axis_lists=True,
    differences=[
        Difference(
            "*int8* *int16* *int32* *int64* *bool* *float16* *complex*",
            "Paddle has no kernel for this dtype on this place",
            "kernel .* is not registered",
        ),
        Difference(
            "process/pickle-*", "these tensors do not offer pickle", "cannot pickle 'Tensor'"
        ),
        Difference(
            "copy/copy_-*-from-* copy/copy_-*-to-*",
            "across places, the destination has to be contiguous",
            "(?i)contiguous",
        ),
        Difference("create/full-complex*", "full takes real numbers", "convert complex to float"),
        Difference("dlpack/*", "from_dlpack takes capsules only", "must be PyCapsule"),
        Difference(
            "view/assign_mask-tensor-*",
            "a value assigned through a mask has to broadcast to the whole tensor",
            "for expand_v2 op",
        ),
    ],
)
