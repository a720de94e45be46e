"""The kernels that serve every target: each op's meaning, in TOSA where TOSA can say it."""
