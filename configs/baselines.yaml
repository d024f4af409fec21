# The paper's four grid searches, for `lightning-fer baselines`. The keys are scikit-learn's.
logistic_regression:
  C: [0.01, 0.1, 1, 10]
  max_iter: [10, 100, 1000, 10000]
  solver: [lbfgs, liblinear, newton-cg, newton-cholesky, sag, saga]
  class_weight: [null, balanced]
svm:
  C: [0.01, 0.05, 0.1, 0.2, 0.5, 1, 10]
  kernel: [linear, poly, rbf, sigmoid]
  degree: [1, 2, 3, 4, 5]
  gamma: [scale, auto]
  class_weight: [null, balanced]
  tol: [1.0e-3, 1.0e-4]
random_forest:
  n_estimators: [5, 10, 50, 100, 200]
  max_depth: [null, 10, 20]
  criterion: [gini, entropy, log_loss]
  min_samples_split: [2, 4]
  min_samples_leaf: [1, 2]
  max_features: [sqrt, log2, null]
  class_weight: [null, balanced, balanced_subsample]
gradient_boosting:
  class_weight: [balanced, null] # passed as sample weights; the first wins a tie
  n_estimators: [50, 100, 200]
  learning_rate: [0.01, 0.1, 0.5]
  max_depth: [2, 3, 5, 10]
  min_samples_split: [2, 4]
  min_samples_leaf: [1, 2]
  max_features: [sqrt, log2, null]
