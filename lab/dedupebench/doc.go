// Package dedupebench measures the overhead of dedupe over HTTP, compared with a plain transaction
// and with the common three-commit design.
//
//	go test ./lab/dedupebench -bench 'SQLite|Postgres|Pgx|MySQL' -benchtime 31x
//
// In each iteration every design runs briefly, in random order, so that system noise affects all of
// them equally. The results are the medians of each design's rate and of its ratio to the baseline
// rate of the same iteration.
//
// It also measures whether the relay slows down under a large backlog:
//
//	go test ./lab/dedupebench -bench Backlog -benchtime 1x -timeout 30m
package dedupebench
