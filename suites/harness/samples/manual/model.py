import torch


def layer(env, tokens=2048):
    def fn(x):
        rows = x[: x.shape[0] // env.world_size].float()
        normed = rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-5)
        return normed.clamp(-448, 448).to(torch.float8_e4m3fn)

    x = torch.randn(tokens, 8192, device=env.device, dtype=torch.bfloat16)
    torch._dynamo.mark_dynamic(x, 0)
    return fn, (x,)
