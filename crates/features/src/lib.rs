//! Has no code. Its manifest makes every build in the workspace share one copy of each dependency.
