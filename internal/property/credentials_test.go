package property_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"strings"
	"sync"
	"time"
)

// A credentialIssuer creates and validates Authorization values of the form "Bearer OWNER/SERIAL".
type credentialIssuer struct {
	servers *serverConfig
	log     *eventLog
	stop    <-chan struct{}

	mu         sync.Mutex
	serial     int
	fetchCount int
	expiries   map[string]time.Time // of the tokens that are not revoked; zero for no expiry
}

// staticCredential is the Authorization value set by the caller or a hook. Values with this prefix are never revoked.
const staticCredential = "Bearer " + primary + "/static"

func parseCredentialOwner(authorization string) string {
	owner, _, _ := strings.Cut(strings.TrimPrefix(authorization, "Bearer "), "/")
	return owner
}

func (i *credentialIssuer) rotateCredential() string {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.serial++
	return fmt.Sprint(staticCredential, i.serial)
}

// newTokenFetcher returns the function for idem.WithTokens at owner.
func (i *credentialIssuer) newTokenFetcher(owner string) func(context.Context) (string, time.Time, error) {
	return func(context.Context) (token string, expiry time.Time, err error) {
		select {
		case <-time.After(i.servers.TokenFetchDuration):
		case <-i.stop:
		}
		i.mu.Lock()
		defer i.mu.Unlock()
		i.fetchCount++
		if i.fetchCount == i.servers.FailingTokenFetch {
			i.log.printf("token fetch failed")
			return "", time.Time{}, errors.New("the issuer is unavailable")
		}
		if i.servers.TokenLifetime > 0 {
			expiry = time.Now().Add(i.servers.TokenLifetime)
		}
		token = fmt.Sprintf("Bearer %s/token%d", owner, i.fetchCount)
		i.expiries[token] = expiry
		return token, expiry, nil
	}
}

func (i *credentialIssuer) revokeTokens() {
	i.mu.Lock()
	defer i.mu.Unlock()
	clear(i.expiries)
}

func (i *credentialIssuer) isAuthorized(r *http.Request) bool {
	isRequired := i.servers.groupOf(r.Host) == primary && i.servers.Credentials != noCredentials ||
		r.Host == external && i.servers.HasExternalTokens
	authorization := r.Header.Get("Authorization")
	if !isRequired || strings.HasPrefix(authorization, staticCredential) {
		return true
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	expiry, isIssued := i.expiries[authorization]
	return isIssued && (expiry.IsZero() || time.Now().Before(expiry))
}

// A checkedJar checks each cookie that it stores. A cookie's value is the host that set it.
type checkedJar struct {
	*cookiejar.Jar
	sim *simulation
}

func (j checkedJar) SetCookies(u *url.URL, cookies []*http.Cookie) {
	for _, cookie := range cookies {
		checkStoredCookie(j.sim, u.Host, cookie)
	}
	j.Jar.SetCookies(u, cookies)
}
