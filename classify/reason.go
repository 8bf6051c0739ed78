package classify

// A Reason says why an attempt is retried or is the last. It is an error, so that whatever stops a
// call can wrap one. Its text is for logs and may change.
type Reason string

func (r Reason) Error() string { return string(r) }

// These reasons describe the result of an attempt.
const (
	ReasonSuccess       Reason = "success"
	ReasonRedirect      Reason = "redirect"
	ReasonClientError   Reason = "rejected"
	ReasonReplayed      Reason = "replayed response"
	ReasonServerError   Reason = "server error"
	ReasonRateLimited   Reason = "rate limited"
	ReasonStillRunning  Reason = "may still be running"
	ReasonRetryHeader   Reason = "the server's retry header"
	ReasonNotSent       Reason = "never reached the server"
	ReasonNoResponse    Reason = "no response"
	ReasonPermanent     Reason = "permanent failure"
	ReasonBodyFailed    Reason = "response body failed"
	ReasonRule          Reason = "a retry rule"
	ReasonLostHedge     Reason = "lost the hedge"
	ReasonTokenRejected Reason = "access token rejected"
)

// These reasons stop a call, or a retry that could have helped.
const (
	ReasonCallEnded     Reason = "the call has ended"
	ReasonUnsafe        Reason = "a retry could apply it twice"
	ReasonNotReplayable Reason = "the request body cannot be sent again"
	ReasonNoAttempts    Reason = "no attempts left"
	ReasonNoTime        Reason = "no time left to wait"
	ReasonKeyExpired    Reason = "the key has expired"
	ReasonHostDown      Reason = "the host is down"
	ReasonQueueFull     Reason = "too many calls are waiting"
	ReasonInvalid       Reason = "invalid call"
	ReasonHookFailed    Reason = "a hook has failed"
)
