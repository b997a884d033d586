"""The statements that programs are made of, as templates with holes.

| Hole | What fills it |
|---|---|
| `$x` | The subject, a tensor |
| `$y`, `$m`, `$t` | A tensor that broadcasts with it, a mask for it, and any tensor |
| `$d`, `$e`, `$i` | Two of its dimensions, and indices along `$d` |
| `$n`, `$k`, `$b`, `$T` | An int, any number, a bool and a dtype |
| `$p`, `$z` | 1 to 3, and 0 to 2 |
| `$c`, `$g`, `$K` | A count of channels, a count of groups, and a window |
| `$R`, `$L` | "2d" and "bilinear", or their like for the subject's rank |
| `<a|b>` | One of the choices |

`W(...)` is a lasting weight of that shape, and `V(...)` a positive one. See `scope.py`.
"""


def table(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


VIEWS = table("""
$x.transpose($d, $e); $x.unsqueeze($d); $x.squeeze(); $x.squeeze($d); $x.flatten(); $x.reshape(-1)
$x.view(-1); $x.reshape($x.shape[0], -1); $x.reshape($x.shape[::-1]); $x.movedim($d, $e); $x.mT
$x[$n:]; $x[:$n]; $x[::$p]; $x[..., $z::2]; $x[..., :$n]; $x[$n]; $x[..., $n]; $x[:, $z:$n]
$x[None]; $x[...]; $x[:, None]; $x[-$p:]; $x[:, -1]; $x.narrow($d, $z, $z); $x.select($d, $n)
$x.detach(); $x.data; $x.expand($p, *$x.shape); $x.expand_as($y); $x.diagonal($n)
$x.unfold($d, $p, $p); $x.ravel(); $x.chunk($p, $d)[-1]; $x.split($p, $d)[0]; $x.unbind($d)[-1]
$x.tensor_split($p, $d)[-1]; $x.contiguous(); $x.to($T); $x.type_as($t); $x.float()
torch.atleast_2d($x); $x.view($T); +$x; torch.broadcast_tensors($x, $y)[0]
$x.unflatten($d, (-1, $p)); $x.flatten($z); $x.sum_to_size($y.shape)
torch.einsum('...ij->...ji', $x); $x.as_strided(($p, $p), ($z, $z)); torch.as_tensor($x, dtype=$T)
F.dropout($x, 0.5, False); $x.contiguous(memory_format=torch.channels_last); $x.view_as($x); $x.T
""")

EXACT = table("""
$x + $y; $x - $y; $x * $y; $x / $y; $x + $k; $k - $x; $x * $k; $x / $k; $k / $x; -$x; $x.abs()
$x.sign(); $x // $k; $x % $k; $x.fmod($y); $x.div($y, rounding_mode='<floor|trunc>')
$x.add($y, alpha=$k); $x.square(); $x <<|<=|>|>=|==|!=> $y; $x <<|<=|>|>=|==|!=> $k; $x <&|^> $y
~$x; $x.logical_<and|or|xor>($y); $x.logical_not(); $x.<floor|ceil|round|trunc|frac>()
$x.<isnan|isinf|isfinite>(); $x.nan_to_num(); torch.<maximum|minimum>($x, $y)
torch.where($m, $x, $y); torch.where($m, $x, $k); torch.where($m, $k, $k); $x.masked_fill($m, $k)
$x.clamp($k, $k); $x.clamp(<min|max>=$k); $x.clamp(<min|max>=$y); $x.relu(); F.hardtanh($x, $k, $k)
F.threshold($x, $k, $k); F.leaky_relu($x, $k); $x.clone(); $x.<long|int|bool|double|float|byte>()
torch.cat([$x, $y], $d); torch.cat([$x, $x, $t], $d); torch.stack([$x, $y], $d); $x.flip($d)
$x.roll($n, $d); $x.roll($n); $x.repeat(*[$p] * $x.dim()); $x.tile($p); $x.repeat_interleave($p, $d)
$x.<triu|tril>($n); F.pad($x, ($z, $n), value=$k)
F.pad($x, ($z, $z), '<reflect|replicate|circular>'); $x.diff(dim=$d); torch.<zeros|ones>_like($x)
torch.full_like($x, $k); $x.new_full(($p,), $k); torch.full($x.shape, $k)
torch.arange($x.shape[-1]); torch.arange($n); torch.tensor([$k, $k]); torch.tensor($k)
torch.eye($x.shape[-1]); $x.<amax|amin|argmax|argmin|any|all>($d, keepdim=$b)
$x.<max|min|argmax|any|all>(); $x.<max|min>($d)[<0|1>]; $x.index_select($d, $i); $x[$i]; $x[..., $i]
$x[$i, $i]; $x[$i - 1, ..., None]; $x[$m]; $x[[0, -1]]; $x.nonzero()
$x.gather($d, $x.argsort(dim=$d, stable=True)); $x.sort(dim=$d, stable=True)[<0|1>]
F.embedding($i, $x); $x.index_add($d, $i, $x.index_select($d, $i)); $x.index_fill($d, $i, $k)
$x.count_nonzero($d); F.one_hot($i); $x * $x.shape[$d]; $x + $x.numel(); $x + $t.flatten()[0].item()
$x[:int($m.sum())]; $x * len($t); $x if $x.shape[$d] > 2 else $y; $x + 1 if $m.any() else $x
$x if $n > 1 else -$x; $x + $t.flatten()[0]; torch.rand_like($x); $x + torch.randn($x.shape)
F.dropout($x, <0.5|0.0|1.0|abs(k) % 1>); torch.randperm($x.shape[0]); sum($x)
torch.stack([r * 2 for r in $x]); $x.masked_fill($m, $t.flatten()[0]); torch.outer($x.flatten(), $i)
""")

INEXACT = table("""
$x.<exp|expm1|log|log1p|erf|sin|cos|tanh|sigmoid|sqrt|rsqrt|reciprocal>(); $x ** $k; $k ** $x
$x ** <2|3|4|-1|-2|0.5|-0.5>
F.<gelu|silu|mish|softplus|logsigmoid|elu|selu|celu|hardswish|hardsigmoid|relu6|softsign>($x)
F.glu($x, $d); F.gelu($x, approximate='tanh'); F.softplus($x, $k, $k); F.<elu|celu>($x, $k)
$x.lerp($y, <$k|$y>); $x.<addcmul|addcdiv>($y, $y, value=$k)
$x.<sum|mean|logsumexp|var|std>($d, keepdim=$b); $x.<sum|mean|var|norm>()
$x.<sum|mean|amax|var>(($d, $e)); $x.sum($d, dtype=$T); $x.cumsum($d); $x.<softmax|log_softmax>($d)
$x.prod($d); $x.softmax($d, dtype=$T); $x.norm(<1|2|INF|0|3>, $d)
torch.var_mean($x, $d, correction=$z)[<0|1>]; F.normalize($x, dim=$d)
F.<layer_norm|rms_norm>($x, $x.shape[-1:]); F.cosine_similarity($x, $y, $d); $x @ $t; $x @ $x.mT
$x.mT @ $y; F.<l1|mse|smooth_l1|huber>_loss($x, $y, reduction='<mean|sum|none>')
F.binary_cross_entropy_with_logits($x, $y); F.linear($x, W($p, $x.shape[-1]), <None|W(1)>)
torch.addmm($t, $x, $x.T, beta=$k); $x.cumprod($d); $x.atan2($y)
torch.einsum('<...i,...i->...|...ij,...kj->...ik|...i,...j->...ij|ij,ij->|ij,kl->il|ii,ij->j>', \
$x, $y)
""")

WRITES = table("""
$x.<add|sub|mul|div>_(<$y|$k>); $x <+|-|*>= <$y|$k>; $x.copy_($y); $x.fill_($k); $x.zero_()
$x.<neg|abs|relu|floor>_(); $x.clamp_($k, $k); $x.masked_fill_($m, $k); $x[$n] = $k; $x[$n:] = $k
$x[..., $z] = $y[..., 0]; $x[$m] = $k; $x[:] = $y; $x[1:] = $x[:-1]; $x[1:] += $x[:-1].clone()
$x[$n] = $x[0]; $x[$i] = $k; $x[$i] += 1; $x[..., ::2] *= $k; $x.data.<add|mul|copy>_($y)
$x.detach().mul_($k); $x.<triu|tril>_($n); $x.<lt|eq>_($y); $x.add_($y, alpha=$k); $x.unsqueeze_(0)
$x.squeeze_(); $x.transpose_($d, $e); torch.<add|mul>($x, $y, out=$t); $x.<normal|uniform>_()
$x.index_add_($d, $i, $x.index_select($d, $i)); $x.logical_not_(); $x <&|^>= $m
$x.fill_diagonal_($k); $x.fill_($t.sum()); torch._foreach_<add|mul>_([$x, $t], $k)
torch._foreach_<add|copy>_([$x, $y], [$y, $x]); $x.addcmul_($y, $y); $x.lerp_($y, $k)
$x[..., :$n] = $y[..., :$n]; $x[0], $x[-1] = $x[-1], $x[0]; $x.data = $y.clone()
F.<relu|hardtanh>($x, inplace=True)
""")

LAYERS = table("""
conv($x, $c, $g, $K, <1|1|2|3|(2, 1)>, <0|1|2|3|'same'|(0, 2)>, <1|1|2|(1, 3)>, $b)
conv($x, $c, 1, 3, 1, <0|1|2>, 1, $b)
conv($x, $x.shape[1] * <1|1|2>, $x.shape[1], $K, $p, $z, <1|1|2>, $b)
conv($x, $c, $g, 1, <1|2>, <0|0|1>, 1, $b); deconv($x, $c, $g, $K, $p, $z, <0|0|1>, <1|1|2>, $b)
conv(F.pad($x, ($z, $z, $z, $z), value=<0|0|-0.0|1>), $c, $g, $K, $p, $z, 1, $b).relu()
F.max_pool$R($x, $K, <None|1|2|3>, <0|0|1>, <1|1|2>, ceil_mode=$b)
F.max_pool$R($x, $K, $p, return_indices=True)[<0|1>]
F.avg_pool$R($x, $K, <None|1|2|3>, <0|0|1>, $b, $b); F.avg_pool2d($x, $K, $p, 0, $b, $b, $p)
F.adaptive_<avg|max>_pool$R($x, <1|2|3|5>); F.lp_pool$R($x.abs() + 1, 2, $p)
F.interpolate($x, <scale_factor=2|scale_factor=0.7|scale_factor=1.1|scale_factor=3.3|size=$c>, \
mode='<nearest|nearest-exact|area|$L>')
F.interpolate($x, <scale_factor=2|scale_factor=1.3|size=$c>, mode='$L', align_corners=True)
F.pad($x, ($z, $p) * ($x.dim() - 2), '<constant|reflect|replicate|circular>')
F.pixel_<shuffle|unshuffle>($x, $p)
F.batch_norm($x, W($x.shape[1]), V($x.shape[1]), <None|W($x.shape[1])>, <None|W($x.shape[1])>, $b)
F.group_norm($x, $g, <None|W($x.shape[1])>, <None|W($x.shape[1])>)
F.instance_norm($x, weight=<None|W($x.shape[1])>)
F.layer_norm($x, $x.shape[-1:], <None|W($x.shape[-1])>, <None|W($x.shape[-1])>)
F.layer_norm($x, $x.shape[1:]); F.prelu($x, W(<1|$x.shape[1]>)); F.linear($x, W($c, $x.shape[-1]))
F.linear($x, W($x.shape[-1], $x.shape[-1]).t(), W($x.shape[-1]))
attend($x, $y, $y, <None|'causal'|'bool'|'float'|'row'|'hole'|'min'>)
attend($x, $x[..., ::2, :], $x[..., ::2, :$c], <None|'causal'|'bool'|'min'>)
attend($x, $x[:, :1], $x[:, :1], <None|'causal'|'bool'>, enable_gqa=$b)
attend($x[..., :1, :], $x, $x, <None|'causal'|'hole'>, scale=<0.3|2.0>); $x @ W($x.shape[-1], $c)
W($c, $x.shape[-2]) @ $x; $x @ W($x.shape[-1]); $x @ $y.mT; $x.mT @ $y
($x @ $x.mT).softmax(-1) @ $y; torch.baddbmm(W(1), $x[0], $y[0].mT)
torch.einsum('bc...,dc->bd...', $x, W($c, $x.shape[1])); F.unfold($x, $K)
recur(<'lstm'|'gru'>, $x.flatten(2), $c, $b, $b)
F.cross_entropy($x, $x.detach().argmin(1), ignore_index=$z); $x + $y; $x * $y; $x.relu()
F.<relu6|gelu|silu|hardswish|tanh>($x); $x.clamp($k, $k); $x.mean((-1, -2), keepdim=True)
$x.contiguous(memory_format=torch.channels_last); $x.transpose(-1, -2); $x[..., 1:]; $x[:, ::2]
torch.cat([$x, $y], 1); $x.softmax($d); $x - $x.<mean|amax>($d, keepdim=True); $x.flip($d)
$x.transpose(1, 2)
""")

LAYER_WRITES = table("""
$x.relu_(); $x += $y; $x.clamp_(-1, 1); $x[:, 0] = 0; $x.mul_($k); $x[..., 1:].add_(1)
""")

# Only operators that have kernels, so that long programs become loops, bands and epilogues.
FUSED = table("""
$x <+|-|*> $y; $x <+|-|*> $y; $x * $k; $x + $k; $x.<relu|abs|neg|tanh|sin|clone>()
torch.where($m, $x, $y); $x > $y; $x.<sum|mean|amax|amin>($d, keepdim=True); $x.<sum|amax>($d)
$x - $x.<mean|amax>($d, keepdim=True); $x.<sum|mean>(); $x.<softmax|log_softmax|cumsum>($d)
F.<layer_norm|rms_norm>($x, $x.shape[-1:]); $x.flip($d); $x.roll($p, $d)
$x @ W($x.shape[-1], $x.shape[-1]); F.linear($x, W($x.shape[-1], $x.shape[-1]), W($x.shape[-1]))
$x @ $x.mT / 8 if $x.shape[-2] < 300 else $x; torch.cat([$x, $y], $d)
torch.cat($x.chunk(2, $d)[::-1], $d); torch.stack([$x, $y], $d); $x.<triu|tril>($z)
F.pad($x, (1, 1))[..., <2:|:-2>]; $x.contiguous(); $x.mT.reshape($x.shape); $x.maximum($y)
$x.masked_fill($m, $k); torch.<zeros|ones>_like($x)
$x.scatter($d, $x.argsort(dim=$d, stable=True), $x)
$x.<index_add|index_copy>($d, mixed($x, $d), $x)
$x.index_select($d, torch.arange($x.shape[$d]).flip(0)); $x.<float|long|double>(); $x.sort($d)[0]
$x.mT; $x.transpose($d, $e); $x.chunk(2, $d)[<0|1>]; $x.chunk(2, $d)[<0|1>]; $x[..., <0|1>::2]
$x[<0|1>::2]; $x[<1:|:-1>]; $x[..., <1:|:-1>]; $x.view($x.shape[::-1]); $x.view(-1)
$x.view(<2|4>, -1); $x.select($d, <0|-1>); $x.narrow($d, <0|-1>, 1); $x.detach(); $x.expand_as($t)
$x.diagonal(0, -1, -2); $x.unfold(-1, 2, 1)[..., <0|1>]; $x.view_as($t); $x.data
""")

FUSED_WRITES = table("""
$x.<add|sub|mul>_(<$y|$y|$k>); $x.copy_($y); $x.copy_($y); $x.fill_($k); $x.<neg|abs|relu|tanh>_()
$x.masked_fill_($m, $k); $x.chunk(2, $d)[0].<add|copy>_($y.chunk(2, $d)[1]); $x[<0|-1>] = $y[<0|-1>]
$x[..., ::2] = $y[..., 1::2]; $x.<triu|tril>_(); $x -= $x.mean($d, keepdim=True); $x.mT.add_($y)
$x.copy_($x.<flip|softmax|cumsum>($d)); $x[1:] += $x[:-1] * 1; $x.lerp_($y, 0.5)
$x += $x @ W($x.shape[-1], $x.shape[-1]); $x.addmm_($y * 1, W($x.shape[-1], $x.shape[-1]))
$x += torch.rand_like($x)
""")

# Only operators that have derivatives, so that long programs become fused backward passes.
SMOOTH = table("""
$x <+|-|*> $y; $x <+|-|*> $y; $x / ($y.abs() + 1); $k <+|-|*> $x; $x / 3; $x.add($y, alpha=$k)
$x.<relu|abs|neg|tanh|sin|cos|sigmoid|square|clone|contiguous>()
F.<gelu|silu|softplus|leaky_relu>($x)
($x.abs() + 1).<sqrt|rsqrt|log|log1p|reciprocal>(); $x.tanh().exp(); $x.sin() ** <1|2|3>
torch.where($m, $x, $y); $x.masked_fill($m, $k); $x.<sum|mean>($d, keepdim=$b); $x.<sum|mean>()
$x.<softmax|log_softmax>($d); F.layer_norm($x, $x.shape[-1:], W($x.shape[-1])); F.mse_loss($x, $y)
$x @ W($x.shape[-1], $x.shape[-1])<|.T>; F.linear($x, W(3, $x.shape[-1]), W(3))
$x @ $x.mT / 8 if $x.shape[-2] < 300 else $x; torch.<cat|stack>([$x, $y], $d)
$x.index_select($d, $i)
$x.mT; $x.transpose($d, $e); $x[..., <0|1>::2]; $x.select($d, -1); $x.reshape(-1)
$x.unsqueeze($d)
$x.expand(2, *$x.shape); F.embedding($i, $x); F.cross_entropy($x, torch.arange(len($x)) % 2)
F.conv<1|2>d($x, W(2, $x.shape[1], *[1] * ($x.dim() - 2)), W(2)); F.max_pool2d($x, 2); F.dropout($x)
F.dropout($x, 0.1); F.dropout($x.mT, 0.3); F.avg_pool2d($x, <1|2>); F.adaptive_avg_pool2d($x, <1|2>)
F.batch_norm($x, <None, None|V($x.shape[1]).detach(), W($x.shape[1]).detach()>, training=True)
F.batch_norm($x, None, None, W($x.shape[1]), V($x.shape[1]), True); $x.split($p, $d)[-1] * 2
sum(p.sin() for p in $x.unbind($d)); torch.cat($x.chunk($p, $d)[::-1], $d); F.hardtanh($x)
$x[:1] * $x[1:]; $x[-2:]; $x[$i]; $x[..., $i]; $x.index_add($d, $i, $y.index_select($d, $i))
($x * $y).<relu_|tanh_|sigmoid_>(); ($x + 1).<add_|sub_|mul_>($y); F.silu($x * 2, True)
$x.exp().mul_(2); F.scaled_dot_product_attention($x, $y, $x, dropout_p=<0.0|0.2>, is_causal=$b)
F.scaled_dot_product_attention($x, $y, $y, ($x @ $y.mT).detach()<.gt(0)|.sin()>, <0.0|0.2>)
$x.double().sin().float(); F.<relu6|hardswish|hardsigmoid|elu>($x); $x.erf()
F.leaky_relu($x * $y, 0.2, True); $x.clamp(<min|max>=$k); torch.<maximum|minimum>($x, $y)
$x.<amax|logsumexp|var|std>($d, keepdim=$b); $x.<max|min>($d, $b).values; F.normalize($x, dim=$d)
$x.<flip|cumsum>($d); $x.roll($p, $d); F.pad($x, ($z, $p)); $x.repeat(*[1] * $x.dim(), 2)
$x[:1].expand_as($x); F.interpolate($x, scale_factor=2); torch.einsum('ij,kj->ik', $x * 2, $y.sin())
F.rms_norm($x, $x.shape[-1:], W($x.shape[-1]), 0.1); F.instance_norm($x, eps=0.1)
F.group_norm($x, 1, W($x.shape[1]), V($x.shape[1]), 0.1)
F.conv_transpose<1|2>d($x, W($x.shape[1], 2, *[2] * ($x.dim() - 2)), W(2), $p)
""")

AUTOGRAD = table("""
$x.detach().requires_grad_(); $x.clone().requires_grad_(); $x.detach() * 1; $x.detach(); $x.grad
$x.grad * $y
torch.autograd.grad($x.sum(), $t, retain_graph=True, create_graph=$b, allow_unused=True)[0]
$x * W($x.shape[-1], 1).T; torch.no_grad()(lambda: $x <+ $y|[...]|.mT>)()
torch.autocast('cpu')(lambda: $x @ W($x.shape[-1], 2))().float()
""")

AUTOGRAD_WRITES = table("""
with torch.no_grad(): $x.<mul|add|copy>_($y); $x.sum().backward(retain_graph=<True|True|False>)
$x.grad = None; $x.backward($y.detach().expand_as($x), retain_graph=True); $x.grad.<mul|add>_($k)
$x.requires_grad_($b); $x.detach_(); $x.grad = $y.detach(); $x.retain_grad(); $x += W(1, 1)[0, 0]
$x[0] = W(1, 1)[0, 0]; $x.data -= $x.grad
""")

# Each puts an expression, `$E`, beneath a transform, autocast or a subclass.
BENEATH = table("""
torch.vmap(lambda $x: $E, randomness='<same|different>')(torch.stack([$x, $x.flip($d)]))
torch.vmap(lambda $x: $E, -1, <0|-1>)($x[..., None].expand(*$x.shape, $p))
torch.vmap(torch.vmap(lambda $x: $E))($x[None, None]); torch.func.grad(lambda $x: ($E).sum())($x)
torch.vmap(torch.func.grad(lambda $x: ($E).square().sum()))(torch.stack([$x, -$x]))
torch.func.jvp(lambda $x: $E, ($x,), ($x.<clone|neg|detach>(),))[<0|1>]
pull_back(lambda $x: $E, $x); torch.func.jacrev(lambda $x: ($E).flatten()[:3])($x)
torch.func.<jacfwd|hessian>(lambda s: (lambda $x: $E)($x * s).sum())(torch.ones(1))
torch.autocast('cpu', <torch.bfloat16|torch.float16>)(lambda: $E)()
(lambda $x: $E)($x.as_subclass(Tagged)).as_subclass(torch.Tensor)
(lambda $x: $E)(Halved($x * 2)) + 0
""")

# These give no value.
WRITING = (WRITES, LAYER_WRITES, FUSED_WRITES, AUTOGRAD_WRITES)
