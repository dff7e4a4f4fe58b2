"""The steward's web page. It only drives the gate, as the commands do, and runs no script."""
