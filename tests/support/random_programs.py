"""Random tensor programs, as Python source.

A program grows one line at a time. A line is a template with its fields filled at random, and is kept only if the
program still runs on one device, forward and backward, at both of its batch sizes.
"""

import linecache
import math
import random
import re
import textwrap
import warnings
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support.parity import assert_same, backward_from, gradients

TOLERANCE = 1e-8
LARGEST_TENSOR = 1500
LARGEST_VALUE = 1e4

# Templates are separated by semicolons or line ends. `Fields` says what each {field} stands for.
EXPRESSIONS = {
    "pointwise": """
        {v}.tanh(); {v}.relu(); {v} * 2; {v}.round(); {v}.clamp(-0.5, 0.5); {v} > 0; {v}.double(); {v}.long()
        {v} + {w}; {v} * {w}; {v} - {w}; torch.maximum({v}, {w}); torch.where({v} > 0, {v}, {w}); {v} == {w}
        {v}.masked_fill({w} > 0, 0.5); {v}.detach(); {v}.clone(); {v}.type_as({any}); Cube.apply({v})
    """,
    "reshape": """
        {v}.reshape({shape}); {v}.view({shape}); {v}.reshape({shape}); {v}.flatten({d}, {e}); {v}.flatten()
        {v}.reshape({n}, -1); {v}.reshape(-1, {n}); {v}.reshape({k}, -1); {v}.reshape(-1, {k})
        {v}.unflatten({d}, ({n}, -1)); {v}.unflatten({d}, (-1, {n})); {v}.unflatten({d}, ({k}, -1))
        {v}.reshape_as({any}); {v}.transpose({d}, {e}).flatten({d}, {e}); {v}.permute({order}).reshape({shape})
    """,
    "axes": """
        {v}.transpose({d}, {e}); {v}.permute({order}); {v}.movedim({d}, {e}); {v}.mT; {v}.contiguous()
        {v}.unsqueeze({d}); {v}[None]; {v}.squeeze(); {v}.squeeze({d}); {v}.unsqueeze({d}).squeeze()
        {v}.transpose({d}, {e}).contiguous(); {v}.diagonal(0, {d}, {e}); {v}.unfold({d}, 2, 1)
    """,
    "reduction": """
        {v}.{reduce}({dims}, keepdim={flag}); {v}.{reduce}({d}, keepdim={flag}); {v}.{reduce}(); {v}.{reduce}({d})
        {v} - {v}.{reduce}({dims}, keepdim=True); {v} * {any}.{reduce}(); {v}.round().{extreme}({d})[{bit}]
        {v}.round().a{extreme}({dims}); {v}.round().{extreme}(); {v}.arg{extreme}({d}); {v}.arg{extreme}()
        {v}.norm(dim={dims}); {v}.norm(p={k}); ({v} > 1).any({dims}); ({v} > -1).all({d}, keepdim={flag})
        ({v} > 0).sum({dims}); {v}.relu().count_nonzero({d}); torch.var_mean({v}, {dims}, correction={bit})[{bit}]
        {v}.logsumexp({dims}); {v}.tanh().prod({d}); {v}.contiguous().median({d})[0]
    """,
    "along an axis": """
        {v}.softmax({d}); {v}.log_softmax({d}); {v}.cumsum({d}); {v}.cummax({d})[0]; {v}.flip({dims})
        {v}.sort(dim={d}, stable=True)[{bit}]; {v}.roll({k}, {d}); {v}.roll(1); {v}.topk(2, {d})[0]; {v}.diff(dim={d})
        {v}.tril(); F.normalize({v}.exp(), dim={d}); F.pad({v}, ({bit}, {bit}, {bit}, -{bit}))
        F.layer_norm({v}, {v}.shape[-1:]); F.avg_pool1d({v}, 2, 1)
    """,
    "indexing": """
        {v}[{at}{slice}]; {v}[{at}{slice}]; {v}[{at}{i}]; {v}[{at}[1, 0]]; {v}.narrow({d}, {bit}, {k})
        {v}[{at}labels]; {v}[{at}{index}]; {v}[{at}{rows}]; {v}[{at}{rows}, labels]; {v}[{at}labels, {rows}]
        {v}[{rows}, ..., labels]; {v}[{at}{rows}[:, None], {index}]; {v}[{at}{rows}, {rows} % 2]
        {v}[{at}{rows}.flip(0)]; {v}[{v} > 0].sum(); {v}[{at}labels > 0]; {v}.index_select({d}, labels)
        {v}.gather({d}, {v}.argsort(dim={e}, stable=True) % 2); {v}.gather({d}, ({w} > 0).long())
        {v}.scatter({d}, {v}.argmax({d}, keepdim=True), 0.5); {v}.scatter_add({d}, ({w} > 0).long(), {w})
        {v}.index_add({d}, labels, {w}); {v}.index_fill({d}, labels[:1], 2); F.embedding(labels, {v})
        F.one_hot(labels, 3); F.cross_entropy({v}, labels, reduction={loss_reduction})
    """,
    "joining": """
        torch.cat([{v}, {w}], {d}); torch.cat([{v}, {v} * 2], {d}); torch.cat([{v}, {any}], {d})
        torch.stack([{v}, {w}], {d}); torch.stack([{v}, -{v}], -1); {v}.chunk({k}, {d})[{i}]; {v}.split({k}, {d})[{i}]
        {v}.split({n}, {d})[{i}]; {v}.unbind({d})[{i}]; {v}.repeat({repeats}); {v}.repeat_interleave({k}, {d})
        {v}.unsqueeze({d}).repeat_interleave({n}, {d}); {v}.expand({k}, *{v}.shape); {v}.expand({n}, *{v}.shape)
        {v}[..., None].expand(*{v}.shape, {n}); {v}.expand_as({any}); torch.cat([{v}, {w}], {d}).chunk(2, {d})[{bit}]
    """,
    "products": """
        {v} @ {any}; {v} @ {w}.mT; {v}.mT @ {w}; torch.einsum("...i,...i->...", {v}, {w})
        torch.einsum("i...,i...->...", {v}, {w}); torch.einsum("bi,bj->bij", {v}, {any})
        torch.einsum("bij,bk->kbi", {v}, {any}); torch.outer({v}, {any})
        F.scaled_dot_product_attention({v}, {w}, {w}, is_causal={flag})
    """,
    "batch size": """
        {v} / {n}; {v} + {v}.shape[{d}]; {v} / {v}.numel(); {v} * {n} ** 0.5; {v}.clamp(max={n} / 8); {v} * ({n} % 2)
        {v}.sum({d}) / {n}; {rows}; {v} + {rows}; {v} * {rows}[:, None]; torch.zeros_like({v}); {v}.new_zeros({shape})
        {v}.new_ones({n}, {k}); {v}.new_full(({k}, {n}), {n}); torch.full_like({v}, {n})
        torch.eye({n}, dtype=x.dtype, device=x.device); torch.linspace(0, 1, {n}, dtype=x.dtype, device=x.device)
    """,
    "layer": "{layer}({v}); {layer}({v}).tanh()",
}
WRITES = """
    {v}.mul_(2); {v}.add_({w} * 2); {v}.relu_(); {v}.clamp_(min=0); {v}.copy_({w} * 2); {v}.div_({n})
    {v}.sub_({v}.mean({d}, keepdim=True)); {v}.masked_fill_({w} > 0, 1); {v}[{at}{slice}] = 1; {v}[{at}{i}] *= 2
    {v}[{at}{slice}] += 1; {v}[{at}{i}] = {any}.sum(); {v}[{at}{slice}] = {w}[{at}{slice}] * 2; {v}[{v} > 0] = 0
    {v}[{at}labels > 0] = 2; {v}[{at}{rows}, labels] = 3; {v}[{rows}, labels] += {rows}; {v}[{at}labels] = 0
    {v}.view(-1).add_(1); {v}.reshape({shape}).mul_(2); {v}.contiguous().add_(1); {v}.transpose({d}, {e})[0].zero_()
    {v}.chunk(2, {d})[{bit}].neg_(); {v}.cumsum_({d}); {v}.scatter_({d}, {v}.argmax({d}, keepdim=True), 0)
    {v}.detach().mul_(2); {v}.unsqueeze_({d}); {v}.transpose_({d}, {e})
"""
BUFFER_UPDATES = """
    self.running.mul_(0.5).add_({v}.detach().{reduce}({dims})); self.running.add_({v}.detach().{reduce}())
    self.running = self.running + {v}.detach().{reduce}({dims}); self.running[{i}] = {v}.detach().{reduce}()
    self.running.index_add_(0, labels, x.detach()[:, 0]); self.count.add_({n}); self.count += 1
"""
SHARED = ("self.running", "self.count", "self.table")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@dataclass(frozen=True, repr=False)
class Program:
    """A forward of ``x`` (rows, 4), ``y`` (rows, 2, 3) and ``labels`` (rows), and how to call it."""

    lines: tuple[str, ...]
    returned: tuple[str, ...]
    rows: tuple[int, ...]
    shares: tuple[int, ...]
    seed: int

    def __repr__(self):
        return f"\n{self.source()}# rows={self.rows}, shares={self.shares}, seed={self.seed}\n"

    def source(self, result=None):
        body = "\n".join([*self.lines, f"return {result or '[' + ', '.join(self.returned) + ']'}"])
        return f"def forward(self, x, y, labels):\n{textwrap.indent(body, '    ')}\n"

    def build(self, device="cpu", result=None, checkpoint=checkpoint):
        source, filename = self.source(result), "<random program>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        scope = {"torch": torch, "F": F, "Cube": Cube, "checkpoint": checkpoint, "__name__": __name__}
        exec(compile(source, filename, "exec"), scope)
        model = type("Model", (nn.Module,), {"forward": scope["forward"]})()
        torch.manual_seed(self.seed)
        model.table = nn.Parameter(torch.randn(3, 4, dtype=torch.float64))
        model.register_buffer("running", torch.randn(4, dtype=torch.float64))
        model.register_buffer("count", torch.tensor(1))
        for name, *widths in dict.fromkeys(re.findall(r"(linear_(\d+)_(\d+))", source)):
            model.add_module(name, nn.Linear(*map(int, widths), dtype=torch.float64))
        return model.to(device)

    def inputs(self, rows, device="cpu"):
        torch.manual_seed(self.seed + rows)
        x, y = torch.randn(rows, 4, dtype=torch.float64), torch.randn(rows, 2, 3, dtype=torch.float64)
        return x.to(device).requires_grad_(), y.to(device), torch.randint(3, (rows,)).to(device)

    def observe(self, call, model, rows, device=None):
        """All that one training step lets the caller see."""
        inputs = self.inputs(rows, device or model.table.device)
        model.zero_grad()
        outputs = call(*inputs)
        backward_from(outputs)
        return {
            "outputs": outputs,
            "gradients": gradients(model),
            "gradient of x": inputs[0].grad,
            "inputs": inputs,
            "buffers": dict(model.named_buffers()),
        }

    def is_well_defined(self):
        """Whether it runs, and its results depend neither on rounding nor on what a checkpoint recomputes."""
        try:
            model, twin = self.build(), self.build(checkpoint=lambda block, *args, **_: block(*args))
            for rows in self.rows:
                expected = self.observe(model, model, rows)
                with RoundingNoise():
                    assert_same(self.observe(twin, twin, rows), expected, TOLERANCE / 10)
                found = [*expected["gradients"].values(), expected["gradient of x"]]
                assert all(grad is None or grad.isfinite().all() for grad in found)
        except Exception:
            return False
        return True

    def simpler(self):
        for field in ("returned", "lines", "rows"):
            items = getattr(self, field)
            for index in reversed(range(len(items)) if len(items) > 1 else ()):
                yield replace(self, **{field: items[:index] + items[index + 1 :]})


class RoundingNoise(TorchDispatchMode):
    """Disturbs the results whose last digits may depend on how the batch is split."""

    INEXACT = re.compile(r"sum|mean|var|std|norm|mm|mv|dot|softmax|tanh|exp|attention|pow|prod")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if self.INEXACT.search(op.__name__) and not op.is_view:
            for part in result if isinstance(result, tuple) else [result]:
                if part is not None and part.is_floating_point():
                    part.mul_(1 + 1e-13 * torch.randn_like(part))
        return result


def templates(text):
    return [template.strip() for template in re.split("[;\n]", text) if template.strip()]


class Fields(dict):
    """The fields of one template, each drawn when first asked for. ``shapes`` has one shape per batch size."""

    def __init__(self, rng, shapes, rows, subject):
        super().__init__(v=subject)
        self.rng, self.shapes, self.batch_sizes = rng, shapes, rows
        self.sizes = list(zip(*shapes[subject], strict=True))
        self.rank = max(len(self.sizes), 1)

    def __missing__(self, field):
        rng, rank = self.rng, self.rank
        choices = {
            "any": list(self.shapes),
            "at": [":, " * axis for axis in range(rank)] + ["", "..., "],
            "bit": [0, 1],
            "d": range(-rank, rank),
            "e": range(-rank, rank),
            "extreme": ["max", "min"],
            "flag": [False, True],
            "i": [0, 1, -1],
            "index": [name for name in self.shapes if name != self["v"]],
            "k": [1, 2, 2, 3],
            "loss_reduction": ["'mean'", "'sum'", "'none'"],
            "n": ["x.shape[0]", "len(labels)"],
            "reduce": ["sum", "mean", "mean", "var", "std", "amax", "amin"],
            "rows": ["torch.arange(len(x), device=x.device)"],
            "slice": [":1", "1:", ":-1", "::2", "-2:", "1:3", ":len(x)", "len(x):", "-len(x):", ":len(x) // 2"],
        }
        self[field] = rng.choice(choices[field]) if field in choices else getattr(self, f"draw_{field}")()
        return self[field]

    def draw_w(self):
        """Another tensor that broadcasts with the subject."""
        own = self.shapes[self["v"]][0]

        def fits(shape):
            return all(a == b or 1 in (a, b) for a, b in zip(own[::-1], shape[::-1], strict=False))

        others = [name for name, shapes in self.shapes.items() if name != self["v"] and fits(shapes[0])]
        weights = [8 if self.shapes[name][0] == own else 1 for name in others]
        return self.rng.choices([*others, self["v"]], [*weights, 1])[0]

    def draw_dims(self):
        axes = self.rng.sample(range(self.rank), self.rng.randint(1, self.rank))
        return tuple(axis - self.rng.choice([0, self.rank]) for axis in axes)

    def draw_order(self):
        return tuple(self.rng.sample(range(self.rank), self.rank))

    def draw_repeats(self):
        return tuple(self.rng.choice([1, 1, 2]) for _ in range(self.rank + self.rng.randint(0, 1)))

    def draw_layer(self):
        (width,) = set(self.sizes[-1])
        return f"self.linear_{width}_{self.rng.choice([1, 2, 3, 4, 4, 6])}"

    def draw_shape(self):
        """The factors of the subject's sizes, grouped anew and sometimes reordered."""
        factors = []
        for sizes in self.sizes:
            size, found = sizes[0], []
            if len(set(sizes)) > 1:
                size, found = size // self.batch_sizes[0], ["len(x)"]
            while size % 2 == 0 and size > 2:
                size, found = size // 2, [*found, "2"]
            found += [str(size)] * (size != 1 or not found)
            factors += self.rng.sample(found, len(found))
        if self.rng.random() < 0.25:
            self.rng.shuffle(factors)
        groups = "".join(factor + self.rng.choice([" * ", ", "]) for factor in factors).rstrip(" *,").split(", ")
        if self.rng.random() < 0.5:
            groups[self.rng.randrange(len(groups))] = "-1"
        return f"({', '.join(groups)},)"


class Author:
    def __init__(self, rng, layers=1):
        self.rng, self.layers = rng, layers
        rows = tuple(rng.sample([2, 3, 4, 5, 6, 7, 8, 9, 12], 2))
        shares = tuple(rng.choice([1, 1, 1, 2, 5]) for _ in range(rng.choice([2, 3, 3])))
        self.program = Program((), (), rows, shares, rng.randrange(10_000))
        self.shapes = {}
        self.accept(("v0 = self.linear_4_4(x)",))

    def write(self):
        rng = self.rng
        for _ in range(rng.randint(3, 9)):
            rng.choices([self.add_line, self.add_no_grad, self.add_checkpoint], [18, 1, 1])[0]()
        names = [name for name in self.shapes if name.startswith("v")]
        text = "\n".join(self.program.lines)
        unused = [name for name in names if len(re.findall(rf"\b{name}\b", text)) == 1]
        returned = [name for name in names if name in unused or name == names[-1] or rng.random() < 0.2]
        return replace(self.program, returned=tuple(returned))

    def add_line(self):
        rng, name = self.rng, f"v{self.count_variables()}"
        layers = [EXPRESSIONS["layer"]] * self.layers
        family = rng.choice([*EXPRESSIONS.values(), *layers, EXPRESSIONS["reshape"], WRITES, WRITES, BUFFER_UPDATES])
        for attempt in range(12):
            if attempt % 4 == 0:
                template = rng.choice(templates(family))
            recent = [*self.shapes][-1:] * 10 + [*self.shapes][-3:] * 2
            fields = Fields(rng, self.shapes, self.program.rows, rng.choice([*self.shapes, *recent]))
            try:
                line = template.format_map(fields)
            except (ValueError, IndexError):
                continue
            if self.accept((*self.program.lines, line if family in (WRITES, BUFFER_UPDATES) else f"{name} = {line}")):
                return

    def count_variables(self):
        return len(set(re.findall(r"\bv\d+\b", "\n".join(self.program.lines))))

    def add_block(self, wrap):
        before = self.program.lines
        for _ in range(self.rng.randint(1, 3)):
            self.add_line()
        if body := textwrap.indent("\n".join(self.program.lines[len(before) :]), "    "):
            self.accept((*before, wrap(body)))

    def add_no_grad(self):
        self.add_block(lambda body: f"with torch.no_grad():\n{body}")

    def add_checkpoint(self):
        outside = [name for name in self.shapes if name not in SHARED]

        def wrap(body):
            used = "".join(f"{name}, " for name in outside if re.search(rf"\b{name}\b", body))
            last = [*self.shapes][-1]
            call = f"{last} = checkpoint(block, {used}use_reentrant=False)"
            return f"def block({used.rstrip(', ')}):\n{body}\n    return {last}\n{call}"

        self.add_block(wrap)

    def accept(self, lines):
        program, runs = replace(self.program, lines=lines), []
        try:
            model = program.build(result="locals()")
            for rows in program.rows:
                found = {name: getattr(model, name.removeprefix("self.")) for name in SHARED}
                found |= model(*program.inputs(rows))
                runs.append({name: value for name, value in found.items() if isinstance(value, torch.Tensor)})
                for value in runs[-1].values():
                    assert 0 < value.numel() <= LARGEST_TENSOR and value.dim() <= 5 and value.dtype != torch.float32
                    assert math.isfinite(largest := value.detach().double().abs().max()) and largest < LARGEST_VALUE
                backward_from([value for name, value in runs[-1].items() if name not in SHARED])
            assert all(len({run[name].dim() for run in runs}) == 1 for name in runs[0])
        except Exception:
            return False
        age = lambda name: int(name[1:]) if name.startswith("v") else -1  # noqa: E731
        self.program = program
        self.shapes = {name: [run[name].shape for run in runs] for name in sorted(runs[0], key=age)}
        return True


def draw_program(rng: random.Random, layers: int = 1) -> Program:
    with warnings.catch_warnings(action="ignore"):
        while not (program := Author(rng, layers).write()).is_well_defined():
            pass
    return program


def programs(layers=1):
    """Hypothesis draws only the seed: its own mutations would give near copies, and each costs a trace.

    ``layers`` makes a line more likely to call a layer.
    """
    return st.randoms(use_true_random=True).map(lambda rng: draw_program(rng, layers))


# --- The same programs in a random tree of modules, with a line that cannot be captured ---

UNCAPTURABLE = (
    "if x.isnan().any(): raise ValueError",
    "print(end='')",
    "x.detach().cpu().numpy().sum()",
    "sorted(labels.tolist())",
    "[row.shape for row in labels]",
)
INPUTS = ("x", "y", "labels")


@dataclass(frozen=True, repr=False)
class TreeProgram(Program):
    """Runs of lines are the forward of child modules, which get the variables that they use and return their own."""

    def source(self, result=None):
        rng, functions = random.Random(self.seed), []
        lines = [*self.lines]
        lines.insert(rng.randint(0, len(lines)), rng.choice(UNCAPTURABLE))

        def body(lines, known, depth):
            text, position = [], 0
            while position < len(lines):
                is_child = depth < 3 and rng.random() < 0.6
                run = lines[position : position + (rng.randint(1, 4) if is_child else 1)]
                made = re.findall(r"^\s*(v\d+) = ", "\n".join(line for line in run if line[:4] != "def "), re.MULTILINE)
                made += [re.findall(r"(v\d+) = checkpoint", line)[0] for line in run if line[:4] == "def "]
                text += [child(run, known, made, depth)] if is_child else run
                known, position = [*dict.fromkeys([*known, *made])], position + len(run)
            return text

        def child(run, known, made, depth):
            used = ", ".join(name for name in known if re.search(rf"\b{name}\b", "\n".join(run)))
            results, index = f"[{', '.join(made)}]", len(functions)
            functions.append(None)
            inner = "\n".join(
                ["self = part.root", *body(run, used.split(", ") if used else [], depth + 1), f"return {results}"]
            )
            functions[index] = f"def part_{index}(part, {used}):\n{textwrap.indent(inner, '    ')}\n"
            return f"{results} = self.part_{index}{rng.choice(['', '', '', '.forward'])}({used})"

        forward = Program.source(replace(self, lines=tuple(body(lines, list(INPUTS), 0))), result)
        return "".join([*functions, forward])

    def build(self, *args, **options):
        model = super().build(*args, **options)
        for name, function in model.forward.__globals__.items():
            if name.startswith("part_"):
                part = type("Part", (nn.Module,), {"forward": function})()
                vars(part)["root"], part.table = model, model.table
                model.add_module(name, part)
        return model


def tree_programs():
    return programs().map(lambda program: TreeProgram(**vars(program)))


# --- The same programs with their layers on random devices ---


def random_places(model, devices, seed):
    """Each module that has tensors of its own, with a device for them. At least two devices are used."""
    rng, layers = random.Random(seed), [module for module in model.modules() if isinstance(module, nn.Linear)]
    places = [*rng.sample(devices, 2), *rng.choices(devices, k=len(layers))]
    return list(zip([*layers, model], rng.sample(places[: len(layers) + 1], len(layers) + 1), strict=True))


@dataclass(frozen=True, repr=False)
class MovingProgram(Program):
    """Moves the variables of each line to one device, as the code of a model that was placed by hand does."""

    def source(self, result=None):
        lines = []
        for line in "\n".join(self.lines).splitlines():
            indent, layer = re.match(" *", line)[0], re.search(r"self\.linear_\w+", line)
            names = re.findall(r"\b(?:v\d+|x|y|labels)\b", re.sub(r"^ *v\d+ = ", "", line))
            if names and not re.match(r" *(def|return|v\d+ = checkpoint)\b", line):
                weight = f"{layer[0]}.weight" if layer else "self.table" if "self." in line else names[0]
                lines += [f"{indent}{name} = {name}.to({weight}.device)" for name in dict.fromkeys(names)]
            lines.append(re.sub(r"(self\.linear_\w+)\((self\.\w+)\)", r"\1(\2.to(\1.weight.device))", line))
        return Program.source(replace(self, lines=tuple(lines)), result)
