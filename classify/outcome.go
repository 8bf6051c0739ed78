package classify

// An Outcome says whether a write took effect.
type Outcome uint8

// The outcomes. Unknown is the zero value.
const (
	Unknown Outcome = iota
	NotApplied
	Applied
)

// String returns "unknown", "not applied" or "applied".
func (o Outcome) String() string {
	switch o {
	case NotApplied:
		return "not applied"
	case Applied:
		return "applied"
	}
	return "unknown"
}

// A History combines the effects of the attempts at one write. A later rejection does not resolve an
// earlier indeterminate attempt. The zero value is the history of a write that was never sent.
type History struct {
	isRerun, isIndeterminate, hasSucceeded bool
}

// MarkRerun records that an earlier run of the program may have sent the write.
func (h *History) MarkRerun() { h.isRerun = true }

// IsRerun reports whether an earlier run may have applied the write.
func (h History) IsRerun() bool { return h.isRerun }

// Record adds the effect of an attempt.
func (h *History) Record(e Effect) {
	switch e {
	case MaybeApplied:
		h.isIndeterminate = true
	case Declined:
		h.isIndeterminate, h.isRerun = false, false
	case Succeeded:
		h.hasSucceeded = true
	case NoEffect:
	}
}

// MayHaveApplied reports whether a recorded attempt was applied or may have been. From then on only
// an idempotent request may be sent again.
func (h History) MayHaveApplied() bool { return h.isIndeterminate || h.hasSucceeded }

// Outcome returns what is known so far.
func (h History) Outcome() Outcome {
	switch {
	case h.hasSucceeded:
		return Applied
	case h.isIndeterminate || h.isRerun:
		return Unknown
	}
	return NotApplied
}
