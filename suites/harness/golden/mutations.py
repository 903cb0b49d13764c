"""Edits to the source of whole models: regressions, and edits that change nothing."""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Mutation:
    model: str
    edits: list
    told: str = ""
    """What the failure must say."""
    options: dict = field(default_factory=dict)
    effect: str = ""
    """If the edited line launches nothing itself, a part of the line on which it acts."""

    @property
    def blamed(self):
        """Parts of the lines, of which a report's first entry must name one."""
        written = (
            x.strip() for old, new in self.edits for x in new.splitlines() if x.strip() not in old
        )
        return [self.effect] if self.effect else list(written)


def on(model, *texts, told="", effect="", **options):
    return Mutation(model, list(pairwise(texts))[::2], told, options, effect)


def before(line, *new):
    return line, "\n        ".join([*new, line])


MLP = "down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))"
MLP_END = "return down_proj"
VARIANCE = "variance = hidden_states.pow(2).mean(-1, keepdim=True)"
NORM_END = "return self.weight * hidden_states.to(input_dtype)"
OUTPUT = "attn_output = self.o_proj(attn_output)"
QUERY, KEY, VALUE = (
    f"{name}_states = self.{name[0]}_proj(hidden_states).view(hidden_shape).transpose(1, 2)"
    for name in ("query", "key", "value")
)
LOGITS = "logits = self.lm_head(hidden_states)"
LAYER_CALL = "hidden_states = decoder_layer("
BREAK = "torch._dynamo.graph_break()"
SCOPE = "class Scope:\n    def __enter__(self): pass\n    def __exit__(self, *_): pass\n"
NEXT = "\n        "
VIT_MLP = "self.mlp(self.norm2(x))"
VIT_SECOND = f"x = x + self.drop_path2(self.ls2({VIT_MLP}))"


def gated(hidden):
    return MLP, f"g = self.act_fn(self.gate_proj(x)) * self.up_proj(x){NEXT}" + (
        f"down_proj = self.down_proj({hidden})"
    )


ATTENTION_SUM = 'funcol.all_reduce(attn_output, "sum", pair)'
MLP_SUM = 'funcol.all_reduce(down_proj, "sum", pair)'
SHARDED = [
    (OUTPUT, f"{OUTPUT}{NEXT}attn_output = {ATTENTION_SUM}"),
    (MLP_END, f"return {MLP_SUM}"),
]
PREFETCH = "torch.ops._c10d_functional.all_reduce(x.sin(), 'sum', across.group_name)"
WAIT = "other = funcol.wait_tensor(other)"
HIDDEN = "g = self.act_fn(self.gate_proj(x)) * self.up_proj(x)"
PREFETCHING = [
    (MLP, NEXT.join([f"other = {PREFETCH}", HIDDEN, WAIT, "down_proj = self.down_proj(g) + other"]))
]
BASES = {"llama": [], "vit": [], "sharded": SHARDED, "prefetching": PREFETCHING}

REGRESSIONS = {
    # Splits and traffic
    "a scale from the whole tensor": on("llama", *gated("g / g.abs().amax()")),
    "a flip after a norm": on(
        "llama", NORM_END, f"{NORM_END}.flip(1) + hidden_states.amax(1, True).to(input_dtype)"
    ),
    "a mean over the tokens": on("llama", *gated("g - g.mean(1, keepdim=True)")),
    "a fusion limit": on("llama", max_fusion_size=1),
    "a sort in the path": on("llama", LOGITS, f"{LOGITS}.sort(-1).values"),
    "a scan in the path": on("llama", *gated("g.cumsum(1)")),
    "attention spelled out": on(
        "llama", "self.config._attn_implementation,", '"eager",', effect="attn_weights"
    ),
    "a matmul for each half": on(
        "llama",
        LOGITS,
        "logits = torch.cat([self.lm_head(h) for h in hidden_states.chunk(2, 1)], 1)",
    ),
    "a row read twice": on("llama", told="2 passes", **{"triton.persistent_reductions": False}),
    "a strided weight": on(
        "llama",
        "self.embed_tokens(input_ids)",
        "self.embed_tokens(input_ids) + self.table[..., 0]",
        "self.gradient_checkpointing = False",
        "self.table = nn.Buffer(torch.zeros(2, 512, 1024, 16))",
        told="strided",
    ),
    "a transposed result": on("llama", LOGITS, f"{LOGITS}.transpose(1, 2).contiguous()"),
    "a second matmul in training": on("vit", VIT_MLP, f"{VIT_MLP} + self.mlp(x)"),
    # Casts
    "a norm in float64": on(
        "llama",
        "to(torch.float32)\n        variance",
        "to(torch.float64)\n        variance",
        told="fp64",
    ),
    "a rotation in float64": on(
        "llama", "[..., None].float()", "[..., None].double()", told="fp64"
    ),
    "a matmul in float32": on(
        "llama",
        LOGITS,
        "logits = hidden_states.float() @ self.lm_head.weight.float().t()",
        told="fp32",
    ),
    "logits in float32": on("llama", LOGITS, f"{LOGITS}.float()"),
    "float64 in training": on(
        "vit", VIT_SECOND, f"x = (x.double() + {VIT_MLP}).to(x.dtype)", told="fp64"
    ),
    # Work that leaves the compiler
    "a break in the layers' loop": on(
        "llama", LAYER_CALL, f"{BREAK}{NEXT}    {LAYER_CALL}", told="skipped all of"
    ),
    "a break in a try": on(
        "llama", MLP, f"try: {BREAK}; {MLP}{NEXT}finally: pass", told="skipped all of"
    ),
    "a break in a context manager": on(
        "llama",
        MLP,
        f"with Scope(): {BREAK}; {MLP}",
        "def rotate_half",
        SCOPE + "def rotate_half",
        told="skipped all of",
    ),
    "a disabled function": on(
        "llama",
        "def rotate_half",
        "@torch.compiler.disable\ndef rotate_half",
        told="in eager",
        effect="rotate_half(q)",
    ),
    "a print": on("llama", *before(LOGITS, "print(end='')"), told="graph breaks"),
    "a disabled layer in training": on(
        "vit", VIT_MLP, "torch.compiler.disable(self.mlp)(self.norm2(x))", told="backward of eager"
    ),
    # Memory
    "a logit for each pair of tokens": on("llama", *gated("g + (g @ g.transpose(1, 2)) @ g")),
    "activations that are kept": on(
        "llama", *gated("(CALLS.clear(), CALLS.append(g.float()), g)[2]"), told="alive at the peak"
    ),
    "logits that are repeated": on(
        "llama", LOGITS, f"{LOGITS}.repeat(1, 1, 64)", told="alive at the peak"
    ),
    "recomputing in the backward": on(
        "vit",
        VIT_MLP,
        "torch.utils.checkpoint.checkpoint(self.mlp, self.norm2(x), use_reentrant=False)",
    ),
    # Recompiles
    "a counter in the guards": on(
        "llama",
        *before(LOGITS, "self.calls = getattr(self, 'calls', 0) + 1"),
        told="graphs: 1 -> 2",
    ),
    "a list that grows": on(
        "llama", *before(LOGITS, "CALLS.append(len(CALLS))"), told="graphs: 1 -> 2"
    ),
    # Collectives
    "a wider group": on("sharded", MLP_SUM, MLP_SUM.replace("pair", "world"), told="among 4 ranks"),
    "the other dimension's group": on(
        "sharded", MLP_SUM, MLP_SUM.replace("pair", "across"), told="stride 2"
    ),
    "another reduce op": on(
        "sharded", MLP_SUM, MLP_SUM.replace("sum", "avg"), told="reduces with avg"
    ),
    "a collective in float32": on(
        "sharded",
        MLP_SUM,
        MLP_SUM.replace("down_proj", "down_proj.float()") + ".bfloat16()",
        told="fp32",
    ),
    "one more collective": on(
        "sharded", LOGITS, 'logits = funcol.all_reduce(self.lm_head(hidden_states), "sum", pair)'
    ),
    "a collective in eager": on(
        "sharded",
        MLP_SUM,
        f"torch.compiler.disable(lambda: {MLP_SUM} + 0)()",
        told="all_reduce",
    ),
    "a wait that comes too early": on(
        "prefetching",
        f"{HIDDEN}{NEXT}{WAIT}",
        WAIT + NEXT + HIDDEN.replace("(x)", "(x + other)"),
        told="lost overlap",
    ),
}
REFUSED = {
    "one rank's other op": on(
        "sharded",
        MLP_SUM,
        MLP_SUM.replace('"sum"', '"max" if RANK == 3 else "sum"'),
        told=r"all_reduce \(max\)",
    ),
    "one rank without a collective": on(
        "sharded", MLP_SUM, f"down_proj if RANK == 3 else {MLP_SUM}", told="would hang"
    ),
    "groups in another order": on(
        "sharded",
        ATTENTION_SUM,
        ATTENTION_SUM.replace("pair", "world if RANK == 3 else pair"),
        MLP_SUM,
        MLP_SUM.replace("pair", "pair if RANK == 3 else world"),
        told="would deadlock",
    ),
}
"""These would not run, so they get no plan."""


def swapped(first, second, between=NEXT):
    return first + between + second, second + between + first


def renamed(old, new, times):
    return (old, new) * times


HARMLESS = {
    # Renames
    "a renamed local": on(
        "llama", VARIANCE, VARIANCE.replace("variance", "v"), "rsqrt(variance", "rsqrt(v"
    ),
    "a renamed argument": on("llama", f"x):{NEXT}{MLP}", f"h):{NEXT}" + MLP.replace("(x)", "(h)")),
    "a renamed function": on("llama", *renamed("rotate_half(", "half_turn(", 3)),
    "a renamed class": on("llama", *renamed("LlamaMLP(", "FeedForward(", 2)),
    "a renamed layer": on("llama", *renamed("self.gate_proj", "self.w1", 2)),
    "a renamed attribute": on("llama", *renamed("self.variance_epsilon", "self.eps", 3)),
    "a renamed result": on("llama", MLP, MLP.replace("down_proj =", "y ="), MLP_END, "return y"),
    "a renamed layer in training": on(
        "vit", "self.norm2 =", "self.ln =", VIT_MLP, "self.mlp(self.ln(x))"
    ),
    "a renamed group": on(
        "sharded", f"return {MLP_SUM}", f"tp = pair{NEXT}return " + MLP_SUM.replace("pair", "tp")
    ),
    # Reordered statements
    "keys before queries": on("llama", *swapped(QUERY, KEY)),
    "values before keys": on("llama", *swapped(KEY, VALUE)),
    "the sine before the cosine": on(
        "llama", *swapped(*(f"{f} = emb.{f}() * self.attention_scaling" for f in ("cos", "sin")))
    ),
    "the key's rotation first": on(
        "llama",
        *swapped(
            *(f"{x}_embed = ({x} * cos) + (rotate_half({x}) * sin)" for x in "qk"), between="\n    "
        ),
    ),
    "the second half first": on(
        "llama",
        *swapped(
            "x1 = x[..., : x.shape[-1] // 2]", "x2 = x[..., x.shape[-1] // 2 :]", between="\n    "
        ),
    ),
    "the up projection first": on(
        "llama", MLP, f"up = self.up_proj(x){NEXT}" + MLP.replace("self.up_proj(x)", "up")
    ),
    "layers built in another order": on(
        "llama",
        *swapped(
            "self.self_attn = LlamaAttention(config=config, layer_idx=layer_idx)",
            "self.mlp = LlamaMLP(config)",
            between="\n\n        ",
        ),
    ),
    "swapped factors": on("llama", NORM_END, "return hidden_states.to(input_dtype) * self.weight"),
    "swapped terms": on(
        "llama", *renamed("residual + hidden_states", "hidden_states + residual", 2)
    ),
    "swapped terms in training": on("vit", VIT_SECOND, f"x = {VIT_MLP} + x"),
    "keys before queries, sharded": on("sharded", *swapped(QUERY, KEY)),
    # Moved lines
    "blank lines above": on("llama", "class LlamaMLP", "\n" * 50 + "class LlamaMLP"),
    "a comment": on("llama", *before(MLP, "# SwiGLU")),
    "a wrapped line": on("llama", "hidden_states.pow(2).mean(", "hidden_states.pow(2).mean(\n"),
    "a line in three": on("llama", *gated("g")),
    "a helper function": on(
        "llama",
        VARIANCE,
        "variance = mean_square(hidden_states)",
        "def rotate_half",
        "def mean_square(x):\n    return x.pow(2).mean(-1, keepdim=True)\ndef rotate_half",
    ),
    "moved lines in training": on("vit", VIT_SECOND, f"y = {VIT_MLP}{NEXT}x = x + y"),
    # Other spellings
    "keywords": on("llama", "mean(-1, keepdim", "mean(dim=-1, keepdim"),
    "a function for a method": on("llama", "emb.cos()", "torch.cos(emb)"),
    "a reshape for a view": on("llama", QUERY, QUERY.replace(".view(", ".reshape(")),
    "an assertion": on("llama", *before(MLP, "assert x.shape[-1] == self.hidden_size")),
    "a value that is not used": on("llama", *before(MLP, "unused = x.sum()")),
    "another constant": on("llama", "+ self.variance_epsilon", "+ 1e-5"),
}
