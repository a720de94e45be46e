from scaledmm.lowering.attention.plain import plain_form


def cpu_form(attention, target):
    return plain_form(attention)
