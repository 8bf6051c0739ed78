package property_test

import (
	"fmt"
	"strings"
	"time"
)

// The hosts of every scenario. Requests are addressed to primary; secondary may be in its origin group.
const (
	primary   = "primary.test"
	secondary = "secondary.test"
	external  = "external.test"
)

var allHosts = []string{primary, secondary, external}

// retention is how long every server stores an idempotency key.
const retention = 24 * time.Hour

// A scenario is the servers, the client's settings and the program of one test case. Its
// fields are exported so that fmt calls their String methods.
type scenario struct {
	Servers    serverConfig
	Client     clientConfig
	Operations []*operation // run concurrently
}

type serverConfig struct {
	Protocol             protocol
	Group                groupKind // of primary and secondary
	IsSecondaryPlaintext bool
	KeyCoverage          keyCoverage
	KeyHeader            string
	PerCredential        bool
	Credentials          credentialKind // required by primary and its group
	HasExternalTokens    bool           // external requires tokens of its own
	TokenLifetime        time.Duration  // 0 for tokens that do not expire
	TokenFetchDuration   time.Duration
	FailingTokenFetch    int // the number of the fetch that fails, or 0
	ResponseSize         int
	ETag                 string // of responses other than the document
	Outage               outage
}

type clientConfig struct {
	HasJar         bool
	URLHook        urlHook
	HasBodyHook    bool // a hook reads from the request body
	HasRetryRule   bool // a retry rule returns Retry for every failure
	MaxAttempts    int  // here and below, 0 is the default
	AttemptTimeout time.Duration
	HedgeDelay     time.Duration
	BodyLimit      int64
	RefusalSeed    uint64 // if not 0, seeds a base wrapper that refuses some connections
}

type protocol string

const (
	http1    protocol = "HTTP/1.1"
	http1TLS protocol = "HTTP/1.1+TLS"
	http2    protocol = "HTTP/2"
)

type groupKind string

const (
	noGroup   groupKind = "none"
	replicas  groupKind = "replicas"
	fallbacks groupKind = "fallbacks"
)

// keyCoverage specifies which hosts honor idempotency keys, and how the contract lists them.
type keyCoverage string

const (
	noHosts        keyCoverage = "none"
	allButExternal keyCoverage = "allButExternal"
	listedHosts    keyCoverage = "listed"
	wildcard       keyCoverage = "wildcard"
)

type credentialKind string

const (
	noCredentials          credentialKind = "none"
	accessTokens           credentialKind = "WithTokens"
	callerCredential       credentialKind = "caller"
	hookCredential         credentialKind = "hook"
	rotatingHookCredential credentialKind = "rotatingHook" // a new value on each attempt
)

// An outage makes Host fail from the start of the scenario. The zero value is no outage.
type outage struct {
	Host     string
	Kind     outageKind
	Duration time.Duration
}

type outageKind string

const (
	dialRefused outageKind = "dialRefused"
	dialTimeout outageKind = "dialTimeout"
	unavailable outageKind = "503"
)

// A urlHook rewrites the request host to Host, starting at attempt FirstAttempt. The zero value is no hook.
type urlHook struct {
	Host         string
	FirstAttempt int
}

// An operation is one logical operation: a first call and its reruns, one after another.
type operation struct {
	ID                   string
	Kind                 operationKind
	Method               string
	KeySource            keySource
	HasOuterSafeToRepeat bool // set for another write, on a context outside the name
	HasFirstRun          bool
	HasFirstSent         bool
	BodyKind             bodyKind
	BodySize             int
	HasContentLength     bool

	runs []run
}

type operationKind string

const (
	read            operationKind = "read"
	write           operationKind = "write" // each execution is another effect
	idempotentWrite operationKind = "idempotentWrite"
	update          operationKind = "Update"
)

// A keySource specifies where an operation's idempotency key comes from. ">" means an inner context.
type keySource string

const (
	anonymous     keySource = "anonymous"
	headerKey     keySource = "header"
	hookKey       keySource = "hook"
	explicitKey   keySource = "WithKey(id)"
	operationName keySource = "WithOperation(id)"
	nameInName    keySource = "WithOperation(id)>WithOperation(pay)"
	nameInKey     keySource = "WithKey(id)>WithOperation(pay)"
	keyInName     keySource = "WithOperation(pay)>WithKey(id)"
	chainedName   keySource = "WithOperation(previous id)>WithOperation(id)" // no outer name after a restart
)

// isNamed reports whether the key comes from WithKey or WithOperation.
func (i keySource) isNamed() bool { return i != anonymous && i != headerKey && i != hookKey }

type bodyKind string

const (
	bytesBody    bodyKind = "bytes"
	oneShotBody  bodyKind = "oneShot"
	seekableBody bodyKind = "seekable"
)

// A run is the plan for one call of an operation.
type run struct {
	Scope       runScope
	Delay       time.Duration // before the call
	TimeoutKind timeoutKind
	Timeout     time.Duration
	Faults      []fault // for the call's first requests, in order
}

// runScope specifies the state that a run shares with the previous run.
type runScope string

const (
	firstRun    runScope = "first"
	sameContext runScope = "sameContext"
	newContext  runScope = "newContext"
	newProcess  runScope = "newProcess"
)

type timeoutKind string

const (
	cancellation  timeoutKind = "cancel"
	deadline      timeoutKind = "deadline"
	clientTimeout timeoutKind = "Client.Timeout"
)

func (s *scenario) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "servers %+v\nclient %+v\n", s.Servers, s.Client)
	for _, op := range s.Operations {
		settings := *op
		settings.runs = nil
		fmt.Fprintf(&text, "operation %s\n", strings.Replace(fmt.Sprintf("%+v", settings), " runs:[]", "", 1))
		for i, r := range op.runs {
			fmt.Fprintf(&text, "  %s %+v\n", formatCallID(op, i), r)
		}
	}
	return text.String()
}

func formatCallID(op *operation, runIndex int) string { return fmt.Sprintf("%s/%d", op.ID, runIndex) }

func (c *serverConfig) originOf(host string) string {
	if c.Protocol == http1 || host == secondary && c.IsSecondaryPlaintext {
		return "http://" + host
	}
	return "https://" + host
}

func (c *serverConfig) honorsKeys(host string) bool {
	return c.KeyCoverage != noHosts && (host != external || c.KeyCoverage != allButExternal)
}

// groupOf returns the first host of the group of host, or host if it has no group.
func (c *serverConfig) groupOf(host string) string {
	if host == secondary && c.Group != noGroup {
		return primary
	}
	return host
}

// storeOf returns the name of the store that has the data and the keys of host.
func (c *serverConfig) storeOf(host string) string {
	if host == secondary && c.Group == replicas {
		return primary
	}
	return host
}

// mayReceiveCredential reports whether host may see a credential for owner: it is in the same
// group, and is not a downgrade from https to http.
func (c *serverConfig) mayReceiveCredential(host, owner string) bool {
	isDowngrade := strings.HasPrefix(c.originOf(owner), "https:") && strings.HasPrefix(c.originOf(host), "http:")
	return c.groupOf(host) == c.groupOf(owner) && !isDowngrade
}
