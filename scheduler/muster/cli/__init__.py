"""The commands, and the wiring behind them."""
