"""The operations before a kernel that work row by row, such as a norm or an activation, as part of that kernel."""
