"""The programs, by subject. Each public function whose one parameter is `compile` is a case."""
