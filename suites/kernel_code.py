"""Reading a Triton kernel's source, for what FileCheck's directives cannot say."""

import re


def is_block_kernel(kernel):
    return "_blk_" in kernel.name


def needed_for(kernel, expression):
    """The expression, and the right side of each assignment that it depends on."""
    assignments = re.findall(r"^ +(\w+) = (.*)", kernel.code, re.MULTILINE)
    needed = [expression]
    for text in needed:
        names = re.findall(r"\w+", text)
        needed += [value for name, value in assignments if name in names and value not in needed]
    return needed


def dimensions_of(kernel, expression):
    """The dimensions of the block along which the expression varies, each with its length."""
    ranges = re.findall(r"arange\(0, (\w+)\)(\[.*?\])", "\n".join(needed_for(kernel, expression)))
    return {dimension: length for length, dimension in ranges}


def accesses_in_loops(kernel):
    """The loads and stores in its loops, except in the single step for a row's unaligned ends."""
    loops = re.findall(r"^ {4}for (.*):\n((?: {8}.*\n)+)", kernel.code, re.MULTILINE)
    bodies = "".join(body for head, body in loops if not head.endswith("range(0, 1)"))
    return re.findall(r"tl\.(?:load|store)\(.*", bodies)


def programs_of(graph, kernel):
    """The size of a block kernel's grid, which is the last argument of its launch."""
    return int(re.search(rf"{kernel.name}\.run\(.*, (\d+), stream=", graph.code)[1])
