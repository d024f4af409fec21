"""One model under a Trainer: fitting, scoring, predicting, calibrating and explaining it."""
