"""Finds PTX that writes a register while an asynchronous product on Hopper may still read it."""

import re

REGISTER_OPERAND = re.compile(r"wgmma\.mma_async\S+\s+\{[^}]*\},\s*\{([^}]*)\}")
WAIT = re.compile(r"wgmma\.wait_group\S+\s+(\w+)")
WRITE = re.compile(r"(?:@\S+\s+)?[a-z][\w.:]+\s+(\{[^}]*\}|%r\d+)\s*,")
BRANCH = re.compile(r"bra(?:\.uni)?\s+(\$\w+)")


def loops(ptx):
    """Each as its statements."""
    for branch in BRANCH.finditer(ptx):
        if (start := ptx.find(f"{branch[1]}:", 0, branch.start())) >= 0:
            yield [each.strip() for each in re.split(r"[;\n]", re.sub(r"//.*", "", ptx[start : branch.start()]))]


def overwritten_operand(ptx):
    """The first such statement in two turns of any loop."""
    for loop in loops(ptx):
        groups = [set()]
        for statement in 2 * loop:
            if operand := REGISTER_OPERAND.match(statement):
                groups[-1].update(re.findall(r"%r\d+", operand[1]))
            elif statement.startswith("wgmma.commit_group"):
                groups.append(set())
            elif wait := WAIT.match(statement):
                groups = groups[-1 - int(wait[1], 0) :]
            elif (write := WRITE.match(statement)) and set().union(*groups) & set(re.findall(r"%r\d+", write[1])):
                return statement
    return None
