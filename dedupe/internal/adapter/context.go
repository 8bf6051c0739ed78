package adapter

import "context"

// RequestContextKey is the key under which an adapter stores the request's context in the context
// of its framework. It is a string because a *gin.Context, by default, resolves no other type of key.
const RequestContextKey = "github.com/idemhttp/idem/dedupe.requestContext"

// LookupValue returns the value of key in ctx, or else in the context that ctx has under [RequestContextKey].
func LookupValue[T any](ctx context.Context, key any) (value T, ok bool) {
	if value, ok = ctx.Value(key).(T); ok {
		return value, true
	}
	if requestContext, isPresent := ctx.Value(RequestContextKey).(context.Context); isPresent {
		value, ok = requestContext.Value(key).(T)
	}
	return value, ok
}
