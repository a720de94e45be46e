"""The passes that finish the stage `tosa` as a module of pure TOSA, for other people's back ends."""
