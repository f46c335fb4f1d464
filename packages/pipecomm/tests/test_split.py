"""`split`, against the model that it was given."""

import copy
import itertools
import random
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fakepg
import pipecomm
from pipecomm import _balance, split

WIDTH = 6


class Model(nn.Module):
    """Its forward pass is `function(self, *inputs)`."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gain = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("offset", torch.randn(WIDTH), persistent=False)
        self.plain, self.calls = torch.randn(WIDTH), 0

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Decoder(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.embedding = nn.Embedding(7, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)
        )
        self.unused = nn.Linear(1, 1)
        self.head = nn.Linear(WIDTH, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("rates", torch.arange(1.0, 1 + WIDTH), persistent=False)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)[:, None] / self.rates
        x = first = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x + positions)
        return self.head(x + first)


def through(stages, *inputs):
    for stage in stages[:-1]:
        inputs = stage(*inputs)
    return stages[-1](*inputs)


def assert_same_pass(stages, model, *inputs):
    """`model` must have parameters of its own. Those of the stages are compared by name."""
    outputs = []
    for call in (lambda *given: through(stages, *given), model):
        torch.manual_seed(1)
        outputs.append(call(*inputs))
        outputs[-1].square().sum().backward()
    torch.testing.assert_close(*outputs)
    found = {true: [] for true in model.parameters()}
    for name, parameter in (pair for stage in stages for pair in stage.named_parameters()):
        found[model.get_parameter(name)] += [parameter.grad] * (parameter.grad is not None)
    for true, gradients in found.items():
        torch.testing.assert_close(sum(gradients) if gradients else None, true.grad)


def without_grad(m, x):
    with torch.no_grad():
        frozen = m.a(x) * 2
    return m.c(m.b(x + frozen))


def in_low_precision(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        x = m.a(x) @ torch.eye(WIDTH)
    return m.c(m.b(x.float()))


def with_dropout(m, x):
    return m.c(F.dropout(m.b(m.a(x)), 0.5, m.training))


def with_state(m, x):
    return m.c(m.b(m.a(x * m.gain) + m.offset) + m.plain) * m.gain


def rare(function):
    return pytest.param(function, marks=pytest.mark.slow)


BETWEEN = {
    "a skip connection": lambda m, x: m.c(m.b(y := m.a(x))) + y * x,
    "a branch on a size": lambda m, x: m.c(m.b(m.a(x) * (2 if len(x) > 3 else len(x) == 1))),
    "dropout": rare(with_dropout),
    "state": rare(with_state),
    "a module that runs in two stages": rare(lambda m, x: m.a(m.c(m.b(m.a(x))))),
    "another module's weight": rare(lambda m, x: m.c(m.b(m.a(x))) @ m.a.weight),
    "a size that is sent": rare(lambda m, x: m.c(m.b(m.a(x))).view(len(x) * 2, -1) / x.numel()),
    "a constant": rare(lambda m, x: m.c(m.b(m.a(x))) * torch.tensor([2.0], device=x.device)),
    "a write in place": rare(lambda m, x: m.c(m.b(m.a(x).relu_()).add_(x))),
    "no_grad": rare(without_grad),
    "autocast": rare(in_low_precision),
    "a checkpoint": rare(lambda m, x: m.c(checkpoint(m.b, m.a(x), use_reentrant=False))),
}


@pytest.mark.parametrize("function", BETWEEN.values(), ids=BETWEEN)
def test_the_code_between_modules_holds_for_other_sizes_and_modes(function):
    whole = Model(function)
    stages = split(Model(function), torch.ones(2, WIDTH), at=["b", "c"])
    for training, rows in ((True, 3), (True, 5), (True, 1), (False, 3)):
        nn.ModuleList([whole, *stages]).train(training)
        assert_same_pass(stages, whole, torch.randn(WIDTH, rows).T)


class Mixture(nn.Module):
    """Its loop depends on the data. The router's result leaves by a hook and by an attribute."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        self.penalty, result = weights.square().mean(), torch.zeros_like(x)
        for index in chosen.unique().tolist():
            (rows,) = torch.where(chosen == index)
            result[rows] = self.experts[index](x[rows]) * weights[rows, None]
        return result


def with_logits(m, x):
    logits = []
    with m.a.router.register_forward_hook(lambda *given: logits.append(given[-1])):
        x = m.a(m.a(x))
    return m.c(m.b(x)) * torch.cat(logits).logsumexp(-1).mean()


def with_inputs(m, x):
    inputs = []
    with m.a.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        x = m.a(x * m.gain)
    return m.c(m.b(x)) * inputs[0]


def with_layer_drop(m, x):
    return m.c(m.b(x if torch.rand([]) < 0.0 else m.a(x)))


@pytest.mark.parametrize(
    "function",
    [
        with_logits,
        rare(lambda m, x: m.c(m.b(m.a(x))) + m.a.penalty),
        rare(lambda m, x: m.c(m.b(m.a(x)))),
        rare(with_inputs),
        rare(with_layer_drop),
    ],
)
def test_a_module_may_loop_over_its_data_and_let_tensors_leak(function):
    whole = Model(function)
    whole.a = Mixture()
    stages = split(copy.deepcopy(whole), torch.ones(3, WIDTH), at=["b", "c"])
    for rows in (3, 8):
        assert_same_pass(stages, whole, torch.randn(rows, WIDTH))


@pytest.mark.slow
def test_a_run_on_zeros_takes_no_memory_for_the_weights():
    model = Model(lambda m, x: m.b(m.c(x)))
    model.c = Lambda(lambda m, x: m.wide(x) if x.sum() >= 0 else x)
    with torch.device("meta"):  # The second weight would take 4 TiB.
        sizes = itertools.pairwise((WIDTH, 2**20, 2**20, WIDTH))
        model.c.wide = nn.Sequential(*itertools.starmap(nn.Linear, sizes))
    first, _ = split(model, torch.ones(2, WIDTH), at=["b"])
    assert first.c.wide[1].weight.is_meta


@pytest.mark.slow
def test_a_result_whose_shape_depends_on_the_data_is_refused_by_name():
    model = Model(lambda m, x: m.b(m.c(x)).sum() / len(m.c(x)))
    model.c = Lambda(lambda m, x: x[x[:, 0] >= 0])
    with pytest.raises(ValueError, match="changes with the data of c"):
        split(model, torch.ones(64, WIDTH), at=["b"])
    model.c = Lambda(lambda m, x: x[x[:, 0] > -100])  # Noise does not reach that far.
    stages = split(model, x := torch.ones(4, WIDTH), at=["b"])
    x[0] = -100
    with pytest.raises(RuntimeError, match=r"c gives a tensor of shape \[3, 6\]"):
        through(stages, x)


def test_a_module_that_rejects_noise_is_split():
    def inner(m, x):
        assert (x >= 0).all()
        return x.sqrt()

    model, x = Model(lambda m, x: m.b(m.c(x))), torch.rand(4, WIDTH)
    model.c = Lambda(inner)
    assert torch.equal(through(split(model, x, at=["b"]), x), model(x))


def test_a_trace_survives_a_debugger_that_holds_its_frames():
    held, function = [], lambda m, x: m.b(m.a(x) + torch.arange(WIDTH))

    def hold(frame, event, _):
        if frame.f_code.co_name == "proxy_call":
            held.append(frame)

    split(Model(function), torch.ones(2, WIDTH), at=["b"])  # Its imports would be slow below.
    sys.setprofile(hold)
    try:
        stages = split(Model(function), torch.ones(2, WIDTH), at=["b"])
    finally:
        sys.setprofile(None)
    assert held
    assert_same_pass(stages, Model(function), torch.randn(3, WIDTH))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def with_a_hook(m, x):
    (x := m.a(x)).register_hook(torch.neg)
    return m.b(x)


def counting(m, x):
    m.calls += 1
    return m.b(m.a(x)) * m.calls


def cut_inside_no_grad(m, x):
    with torch.no_grad():
        return m.b(m.a(x))


ASIDE = []


def putting_aside(m, x):
    ASIDE[:] = [x.square().mean()]
    return x


def putting_aside_on_zeros(m, x):
    ASIDE[:] = [x.square()[0] if x.sum() > 0 else x.abs()[0]]
    return x


def keeping_a_number(m, x):
    m.load = x.abs().sum().item()
    return x


def counting_aside(m, x):
    ASIDE[:] = [int((x > 0).sum())]
    return x


def with_a_loss(m, x):
    pipecomm.add_loss((x := m.a(x)).sum())
    return m.b(x)


UNTRACEABLE = [
    (lambda m, x: m.b(Reversal.apply(m.a(x))), None, "applies Reversal, a custom autograd"),
    (lambda m, x: Reversal.apply(m.b(m.a(x))) + 1, None, "applies Reversal"),
    (with_a_hook, None, "calls register_hook"),
    (counting, None, "changes calls"),
    (lambda m, x: m.b(m.a(x)) * random.random(), None, "draws from Python's random"),
    (
        lambda m, x: m.b(m.a(x)) if x.sum() > 0 else x,
        None,
        r"between the modules of the model at test_split",
    ),
    (cut_inside_no_grad, None, "inside a block under no_grad"),
    (lambda m, x: m.a(x), None, "never calls b"),
    (lambda m, x: m.a(m.b(x)), None, "no module runs between the start of stage 0 and b"),
    (lambda m, x: m.b(m.c(x)), lambda m, x: x[x > 0][0], "c runs neither on tensors without"),
    (lambda m, x: m.b(m.c(m.a(x))) * m.c.load, keeping_a_number, "^c keeps a Python value in load"),
    (with_a_loss, None, "calls add_loss"),
    (lambda m, x: m.b(m.c(x, object())), lambda m, x, _: x, "c is given a object"),
    (lambda m, x: m.b(m.c(x, [])), lambda m, x, seen: seen.append(x) or x, "c changes a list"),
    (lambda m, x: m.b(m.c(m.a(x))) + ASIDE[0], putting_aside, "^c puts a tensor aside"),
    (lambda m, x: m.b(m.c(m.a(x))) + ASIDE[0], putting_aside_on_zeros, "^c puts a tensor aside"),
]


def test_what_a_trace_would_get_wrong_is_refused():
    for function, inner, text in UNTRACEABLE:
        model = Model(function)
        model.c = Lambda(inner) if inner else model.c
        with pytest.raises(ValueError, match=text):
            split(model, torch.ones(2, WIDTH), at=["b"])


@pytest.mark.parametrize(
    ("function", "inner"),
    [
        (lambda m, x: m.b(m.c(x)) * ASIDE[0], counting_aside),
        (lambda m, x: m.b(m.c(x)) + torch.tensor([ASIDE[0]]), counting_aside),
        (lambda m, x: m.b(m.a(m.c(x)) if ASIDE[0] else m.c(x)), counting_aside),
        (lambda m, x: (m.b(m.c(x)), ASIDE[0]), counting_aside),
        (lambda m, x: m.b(x * m.c(x)), lambda m, x: x.sum().item()),
    ],
)
def test_a_number_from_a_run_on_zeros_is_not_frozen(function, inner):
    model = Model(function)
    model.c = Lambda(inner)
    with pytest.raises(ValueError, match="changes with the data of c, and"):
        split(model, torch.ones(2, WIDTH), at=["b"])


@pytest.mark.slow
def test_state_that_a_run_on_zeros_puts_aside_is_refused_and_an_unread_number_is_not():
    def inner(m, x):
        ASIDE[:] = [m.gain]
        return keeping_a_number(m, x)

    model = Model(lambda m, x: m.b(m.c(x)))
    model.c = Lambda(inner)
    model.c.register_buffer("gain", torch.ones(WIDTH))
    assert_same_pass(split(copy.deepcopy(model), x := torch.ones(2, WIDTH), at=["b"]), model, x)
    model.function = lambda m, x: m.b(m.c(x)) * ASIDE[0]
    with pytest.raises(ValueError, match=r"^c puts a tensor aside"):
        split(model, x, at=["b"])


def test_bad_arguments_are_refused():
    model, tokens = Decoder(), torch.zeros(2, 3, dtype=torch.long)
    for keywords, error, text in [
        ({}, ValueError, "either at="),
        ({"at": ["head"], "stages": 2}, ValueError, "either at="),
        ({"stages": 0}, ValueError, "positive int"),
        ({"stages": 7}, ValueError, "runs 6 layers with parameters"),
        ({"at": "head"}, TypeError, r"Pass \['head'\]"),
        ({"at": ["layers.9"]}, ValueError, "no module 'layers.9'"),
        ({"at": ["head", "head"]}, ValueError, "twice"),
        ({"at": ["head", "layers.1"]}, ValueError, "layers.1 runs before head"),
        ({"at": ["layers", "layers.0"]}, ValueError, "no module runs between"),
        ({"stages": 2, "kwargs": {"mask": tokens}}, ValueError, "kwargs is for constants"),
    ]:
        with pytest.raises(error, match=text):
            split(model, tokens, **keywords)


def test_stages_have_the_models_names_and_leave_it_as_it_was():
    model, tokens = Decoder(), torch.randint(7, (2, 3))
    whole = copy.deepcopy(model)
    stages = split(model, tokens, stages=3)
    assert [list(stage.layers) for stage in stages] == [["0"], ["1", "2"], ["3"]]
    saved = [item for stage in stages for item in stage.state_dict().items()]
    assert [name for name, _ in saved] == list(whole.state_dict())
    torch.testing.assert_close(dict(saved), dict(whole.state_dict()))
    assert type(stages[1].layers["1"][0]) is nn.Linear
    assert stages[1].layers["1"][0].weight is model.layers[1][0].weight
    assert stages[-1].head.weight is not stages[0].embedding.weight
    assert_same_pass(stages, whole, tokens)
    nn.ModuleList(stages).to("meta")
    assert list(map(type, model.modules())) == list(map(type, whole.modules()))
    torch.testing.assert_close(model(tokens), whole(tokens))


def test_a_dict_is_keyword_arguments_and_the_result_keeps_its_form():
    def function(m, x, *, mask, factor):
        return {"y": m.b(m.a(x)) * mask * factor, "rest": (None, mask)}

    model, batch = Model(function), {"x": torch.randn(3, WIDTH), "mask": torch.rand(3, 1) > 0.5}
    stages = split(model, batch, stages=2, kwargs={"factor": 3})
    torch.testing.assert_close(through(stages, batch), model(**batch, factor=3))


@pytest.mark.slow
def test_stages_in_different_modes_are_refused_only_if_the_mode_matters():
    x = torch.ones(2, WIDTH)
    stages = split(model := Model(with_state), x, at=["b"])
    stages[0].eval()
    torch.testing.assert_close(through(stages, x), model(x))
    stages = split(Model(with_dropout), x, at=["b"])
    stages[1].eval()
    with pytest.raises(RuntimeError, match="depends on training mode"):
        through(stages, x)


def test_a_buffer_that_no_checkpoint_holds_is_kept_or_must_be_filled():
    whole, tokens = Decoder(), torch.randint(7, (2, 3))
    with torch.device("meta"):
        model = Decoder()
    for is_real in (False, True):
        model.rates = whole.rates if is_real else model.rates
        stages = nn.ModuleList(split(model, tokens, stages=2))
        assert all(parameter.is_meta for parameter in stages.parameters())
        for stage in stages.to_empty(device=torch.get_default_device()):
            stage.load_state_dict({name: whole.state_dict()[name] for name in stage.state_dict()})
        if not is_real:
            with pytest.raises(RuntimeError, match="buffer rates has had no value"):
                through(stages, tokens)
            stages[0].rates.data.copy_(whole.rates)
        torch.testing.assert_close(through(stages, tokens), whole(tokens))


def test_no_other_cuts_make_the_heaviest_stage_lighter():
    def heaviest(weights, starts):
        return max(sum(weights[a:b]) for a, b in itertools.pairwise([0, *starts, None]))

    draw = random.Random(0)
    for _ in range(100):
        weights, stages = draw.choices([1, 2, 5, 30], k=7), draw.randint(2, 7)
        best = min(heaviest(weights, c) for c in itertools.combinations(range(1, 7), stages - 1))
        starts = _balance.starts(weights, stages)
        assert (len(set(starts)), heaviest(weights, starts)) == (stages - 1, best)


@pytest.mark.slow
def test_layers_are_found_inside_sequences_of_sequences():
    def layers(count):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))

    model = nn.Sequential(layers(5), nn.Tanh(), layers(1))
    whole, stages = copy.deepcopy(model), split(model, torch.ones(2, WIDTH), stages=3)
    assert [len(list(stage.parameters())) for stage in stages] == [4, 4, 4]
    assert_same_pass(stages, whole, torch.randn(4, WIDTH))


@pytest.mark.slow
def test_a_stage_can_be_compiled_and_its_layers_checkpointed():
    whole, tokens = Decoder(), torch.randint(7, (2, 3))
    stages = split(copy.deepcopy(whole), tokens, stages=2)
    for name, layer in stages[1].layers.items():
        stages[1].layers[name] = checkpoint_wrapper(layer)
    compiled = [torch.compile(stage, backend="aot_eager") for stage in stages]
    for rows in (2, 1):
        torch.testing.assert_close(through(compiled, tokens[:rows]), whole(tokens[:rows]))


@pytest.mark.slow
def test_meta_stages_declare_the_outputs_for_a_rank_that_runs_alone():
    tokens = torch.randint(7, (4, 3))
    with torch.device("meta"):
        first, _ = split(Decoder(), tokens[:2], stages=2)
    _, last = split(Decoder(), tokens[:2], stages=2)
    with fakepg.init(1, 2):
        declared = {"output_like": lambda stage, microbatch: first(microbatch.to("meta"))}
        pipeline = pipecomm.Pipeline(last, pipecomm.gpipe(2, 2), token_loss, **declared)
        assert pipeline.step(tokens, tokens) > 0


def token_loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


@pytest.mark.slow
@pytest.mark.world(1, 2, semantics="nccl")
def test_a_pipeline_of_stages_from_the_meta_device_ties_them_unasked():
    for name in ("one_f_one_b", "interleaved", "dualpipe_v"):
        torch.manual_seed(0)
        whole, schedule = Decoder(), getattr(pipecomm, name)(dist.get_world_size(), 3)
        placed = pipecomm.check(schedule).stages
        with torch.device("meta"):
            model = Decoder()
        model.rates = whole.rates
        every = split(model, torch.zeros(2, 3, dtype=torch.long), stages=sum(map(len, placed)))
        stages = nn.ModuleList(every[index] for index in placed[dist.get_rank()])
        for stage in stages.to_empty(device=torch.get_default_device()):
            stage.load_state_dict({key: whole.state_dict()[key] for key in stage.state_dict()})
        pipeline = pipecomm.Pipeline(stages, schedule, token_loss)
        for shape in ((7, 3), (4, 5)):
            tokens = torch.randint(7, shape)
            pipeline.step(tokens, tokens)
            token_loss(whole(tokens), tokens).backward()
        for key, parameter in (pair for stage in stages for pair in stage.named_parameters()):
            torch.testing.assert_close(parameter.grad, whole.get_parameter(key).grad, msg=key)
        for training in (True, False):
            stages.train(training)
            if (logits := pipeline.forward(tokens)) is not None:
                torch.testing.assert_close(logits, whole(tokens))
