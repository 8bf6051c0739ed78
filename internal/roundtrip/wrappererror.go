package roundtrip

import (
	"errors"
	"net/http"
	"reflect"
)

// This file describes an error that a wrapper around the base has returned, as it does when it cannot
// get a token. Nothing here shows that the request was not sent: a wrapper that drops the context, or
// a transport without httptrace, sends it without firing a hook.

// findResponse returns the error response that err, or an error that it wraps, has in an exported field.
// That is how oauth2 reports the status of a token endpoint, and this module must not depend on it.
func findResponse(err error) *http.Response {
	for ; err != nil; err = errors.Unwrap(err) {
		value := reflect.Indirect(reflect.ValueOf(err))
		if value.Kind() != reflect.Struct {
			continue
		}
		for field, fieldValue := range value.Fields() {
			if !field.IsExported() {
				continue
			}
			if resp, _ := reflect.TypeAssert[*http.Response](fieldValue); resp != nil && resp.StatusCode >= 400 {
				return resp
			}
		}
	}
	return nil
}

// isOpaque reports whether err has no type or text that shows a transient failure, and the trace
// shows no send of the request itself.
func isOpaque(err error, summary traceSummary) bool {
	return (summary.progress == untraced || summary.isOtherHostOnly) && !isNetworkError(err) && !hasTransientText(err)
}
