"""The figures of Sutton and Barto, 2nd edition. `catalog` names them, and each chapter defines its own."""
