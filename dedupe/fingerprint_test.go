package dedupe_test

import (
	"encoding/hex"
	"fmt"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func (s *server) postAs(key, contentType, body string) testResponse {
	req := s.newRequest("POST", "/", key, body)
	req.Header.Set("Content-Type", contentType)
	return s.doRequest(req)
}

func respondCreated(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) }

func buildJSONMembers(n int) string {
	members := make([]string, n)
	for i := range members {
		members[i] = fmt.Sprintf(`"%d":0`, i)
	}
	return strings.Join(members, ",")
}

func TestJSONIsComparedByContent(t *testing.T) {
	t.Parallel()
	s := newApp(t, newSQLite(t)).startServer(respondCreated, dedupe.WithMaxRequestBytes(4<<20))
	largeArray := `[` + strings.Repeat(`"padding",`, 150_000) + `0]`
	wideObject := strings.Repeat(`"x":{`, 2) + buildJSONMembers(20_000) + "}}"
	longNumber := strings.Repeat("1", 1<<20+1<<19)
	for i, c := range []struct {
		first, second string
		same          bool
	}{
		{`{"a":1,"b":{"c":[],"d":"é"}}`, " {\"b\": {\"d\": \"\\u00e9\", \"c\": [ ]},\n\"a\": 1}\n", true},
		{`{"a":` + largeArray + `,"b":1}`, `{"b":1,"a":` + largeArray + `}`, true},
		{`{"a":1}`, `{"a":1.0}`, false},
		{`{"a":1}`, `{"a":"1"}`, false},
		{`[9007199254740992]`, `[9007199254740993]`, false},
		{`[1,2]`, `[2,1]`, false},
		{`[[1],2]`, `[[1,2]]`, false},
		{`{"a":1,"b":2}`, `{"a":2,"b":1}`, false},
		{`{"a":1,"a":2}`, `{"a":2,"a":1}`, false},
		{`{"a":1,"A":2}`, `{"A":2,"a":1}`, false},
		{`{"a":1,"b":2,` + wideObject + `}`, `{"b":2,"a":1,` + wideObject + `}`, false},
		{`{} {"a":1}`, `{} {"a":2}`, false},
		{`["\ud800"]`, `["\ud801"]`, false},
		{`{"a":1`, `{"a": 1`, false},
		{longNumber + "2", longNumber + "3", false},
		{`0` + strings.Repeat(" ", 3<<20) + `1`, `0` + strings.Repeat(" ", 3<<20) + `2`, false},
	} {
		key := strconv.Itoa(i)
		require.Equal(t, http.StatusCreated, s.postAs(key, "application/json", c.first).status)
		assert.Equal(t, c.same, s.postAs(key, "Application/JSON; charset=utf-8", c.second).isReplayed(), "case %d", i)
		assert.True(t, s.postAs(key, "text/plain", c.first).isReplayed(), "the same bytes, case %d", i)
	}

	for contentType, isJSON := range map[string]bool{
		"application/merge-patch+json": true, "application/x-www-form-urlencoded": true, "": true, "text/plain": false,
	} {
		s.postAs("type "+contentType, contentType, `{"a":1}`)
		assert.Equal(t, isJSON, s.postAs("type "+contentType, contentType, `{ "a": 1 }`).isReplayed(), contentType)
	}
}

// randomJSON generates its value from valueSource, and its whitespace and member order
// from formatSource.
func randomJSON(valueSource, formatSource *rand.Rand, depth int) string {
	space := strings.Repeat(" ", formatSource.IntN(2))
	if depth == 0 {
		return space + strconv.Itoa(valueSource.IntN(1000))
	}
	isObject, members := valueSource.IntN(2) == 0, make([]string, 1+valueSource.IntN(3))
	for i := range members {
		members[i] = randomJSON(valueSource, formatSource, depth-1)
		if isObject {
			members[i] = fmt.Sprintf(`"%d":%s`, i, members[i])
		}
	}
	if !isObject {
		return "[" + strings.Join(members, ",") + space + "]"
	}
	formatSource.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
	return "{" + strings.Join(members, ",") + space + "}"
}

func TestEquivalentJSONEncodingsReplay(t *testing.T) {
	t.Parallel()
	s, formatSource := newApp(t, newSQLite(t)).startServer(respondCreated), rand.New(rand.NewPCG(1, 2))
	for seed := range uint64(50) {
		post := func(stream uint64) testResponse {
			return s.post(fmt.Sprint(seed), randomJSON(rand.New(rand.NewPCG(seed, stream)), formatSource, 3))
		}
		post(0)
		assert.True(t, post(0).isReplayed())
		assertProblem(t, post(1), http.StatusUnprocessableEntity, "send it exactly as it was first sent")
	}
}

func TestDeepJSONIsComparedByteForByte(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(respondCreated)
		for _, brackets := range [][2]string{{"[", "]"}, {`{"a":`, "}"}} {
			for depth, byContent := range map[int]bool{100: true, 101: false, 9990: false} {
				for _, contentType := range []string{"application/json", formType} {
					key := fmt.Sprint(brackets, depth, contentType)
					body := strings.Repeat(brackets[0], depth) + "1" + strings.Repeat(brackets[1], depth)
					require.Equal(t, http.StatusCreated, s.postAs(key, contentType, body).status)
					assert.True(t, s.postAs(key, contentType, body).isReplayed(), key)
					assert.Equal(t, byContent, s.postAs(key, contentType, body+" ").isReplayed(), key)
				}
			}
		}
	})
}

const formType = "application/x-www-form-urlencoded"

func TestFormAndQueryAreComparedByContent(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(respondCreated)
		for i, c := range []struct {
			first, second string
			same          bool
		}{
			{"a=1&b=2", "b=2&a=1", true},
			{"a=x+y&b=%2f&c[d]=1", "c%5Bd%5D=1&%62=/&a=x%20y", true},
			{"a=1&b=2&a=3", "b=2&a=1&a=3", true},
			{"a=1&a=2", "a=2&a=1", false},
			{"a=1&b=2", "a=2&b=1", false},
			{"a=1&b=2", "a=1%26b%3D2", false},
			{"a=%2B", "a=+", false},
			{"a=1&b", "a=1&b=", false},
			{"a=1;b=2", "a=1%3Bb=2", false},
			{"a=%zz&b=1", "a=%yy&b=1", false},
			{"i[][a]=1&i[][b]=2&i[][a]=3", "i[][a]=1&i[][a]=3&i[][b]=2", false},
			{"<p>a&b&c</p>", "<p>a&c</p>&b", false},
			{"a=1&b=2" + strings.Repeat("&", 20_000), "b=2&a=1" + strings.Repeat("&", 20_000), false},
		} {
			for name, post := range map[string]func(key, fields string) testResponse{
				"form": func(key, fields string) testResponse { return s.postAs(key, formType+"; charset=UTF-8", fields) },
				"query": func(key, fields string) testResponse {
					return s.doRequest(s.newRequest("DELETE", "/?"+fields, key, ""))
				},
				"query+JSON": func(key, fields string) testResponse { return s.doRequest(s.newRequest("PUT", "/?"+fields, key, "{}")) },
			} {
				key := fmt.Sprint(name, i)
				require.Equal(t, http.StatusCreated, post(key, c.first).status)
				assert.Equal(t, c.same, post(key, c.second).isReplayed(), key)
				assert.True(t, post(key, c.first).isReplayed(), key)
			}
		}
	})
}

// The digests here were computed outside this package.
func TestStoredDigestsOfFormsAndQueries(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	s := a.startServer(respondCreated)
	for body, expected := range map[string]string{
		"b=/&a=1%201&a=0": "4e113971b94b54472c24b11e4bd834f710e32960726aca50724306c43e589583",
		"a b":             "ab8ffe45834da5cb9ef0bbc6754bf68eb79b3fce2a804132bfc69914750ee5c8",
	} {
		req := s.newRequest("POST", "/?y=2&x=1", body, body)
		req.Header.Set("Content-Type", formType)
		s.doRequest(req)
		var content []byte
		require.NoError(t, a.DB().QueryRow(`DELETE FROM dedupe_keys RETURNING content`).Scan(&content))
		assert.Equal(t, expected, hex.EncodeToString(content))
	}

	// The release of schema version 2 hashed the query as it was sent.
	s.doRequest(s.newRequest("POST", "/?b=2&a=1", "k", "[1]"))
	a.exec(`UPDATE dedupe_keys SET content = x'daa8b0a041e807c1714a6fdd3bf00bf4770848ed703584ef5ffca160ef97cba0'`)
	assert.True(t, s.doRequest(s.newRequest("POST", "/?b=2&a=1", "k", "[ 1 ]")).isReplayed())
}

// encodeUpload returns a multipart form with a new boundary. Each field is a name, a
// file name and the content.
func encodeUpload(t *testing.T, fields ...[3]string) (contentType, body string) {
	var text strings.Builder
	form := multipart.NewWriter(&text)
	for _, f := range fields {
		part, err := form.CreateFormFile(f[0], f[1])
		require.NoError(t, err)
		_, _ = io.WriteString(part, f[2])
	}
	require.NoError(t, form.Close())
	return form.FormDataContentType(), text.String()
}

func TestUploadIsComparedByContent(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(respondCreated)
		post := func(fields ...[3]string) testResponse {
			contentType, body := encodeUpload(t, fields...)
			return s.postAs("k", contentType, body)
		}
		large := strings.Repeat("x", 300<<10)
		one, two, note := [3]string{"f", "1.txt", large}, [3]string{"f", "2.txt", "b"}, [3]string{"note", "n", "c"}
		post(one, two, note)
		assert.True(t, post(one, two, note).isReplayed())
		assert.True(t, post(note, one, two).isReplayed())
		for _, other := range [][][3]string{
			{two, one, note}, {one, two}, {{"f", "1.txt", large + "x"}, two, note}, {one, {"f", "3.txt", "b"}, note},
		} {
			assertProblem(t, post(other...), http.StatusUnprocessableEntity, "could take effect twice")
		}
	})
}

func TestCustomFingerprint(t *testing.T) {
	t.Parallel()
	a := newApp(t, newSQLite(t))
	customServer := a.startServer(a.handleCreate, dedupe.WithFingerprint(func(r *http.Request) (string, error) {
		var amount int
		_, err := fmt.Fscan(r.Body, &amount)
		return fmt.Sprint(amount, r.Header.Get("Currency")), err
	}))
	post := func(target, key, body, currency string) testResponse {
		req := customServer.newRequest("POST", target, key, body)
		req.Header.Set("Currency", currency)
		return customServer.doRequest(req)
	}
	post("/?at=1", "k", "42 at noon", "EUR")
	assert.True(t, post("/?at=2", "k", "42 at one", "EUR").isReplayed())
	assert.Equal(t, http.StatusUnprocessableEntity, post("/?at=1", "k", "42 at noon", "USD").status)
	assert.Equal(t, http.StatusUnprocessableEntity, post("/other", "k", "42 at noon", "EUR").status)
	assert.Equal(t, []string{"42 at noon"}, a.listEffects(), "the handler gets the whole body")

	post("/", "unreadable", "a", "")
	assert.Equal(t, http.StatusUnprocessableEntity, post("/", "unreadable", "b", "").status)
	a.startServer(a.handleCreate).post("older", "7")
	assert.True(t, post("/", "older", "7", "EUR").isReplayed(), "a key from before the option")
}
